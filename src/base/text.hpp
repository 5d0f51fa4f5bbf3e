// Building and parsing the text that people read and type.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace gw {

template <class... Parts>
[[gnu::noinline]] std::string cat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

/// Lower case, without leading and trailing spaces.
std::string normalized(std::string_view text);
std::vector<std::string> split(std::string_view text, char separator);
std::string join(std::span<const std::string_view> words, std::string_view separator = ", ");
std::string errno_text(int error);
/// "512 B", "4 KiB", "1.5 MiB".
std::string size_text(size_t size);

/// Accepts "4096", "4k", "4 MiB", "1.5GB". Every unit is a power of 1024.
std::optional<size_t> parse_size(std::string_view text);
std::optional<size_t> parse_count(std::string_view text);
std::optional<bool> parse_switch(std::string_view text);
/// The index of `text` among lower-case `words`, whatever its case and spaces.
std::optional<size_t> parse_word(std::string_view text, std::span<const std::string_view> words);
/// The word that `text` is most likely a typing mistake for.
std::optional<std::string_view> likely_meant(std::string_view text,
                                             std::span<const std::string_view> words);

}  // namespace gw
