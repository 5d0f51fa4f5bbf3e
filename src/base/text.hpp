// Building the text that people read.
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

}  // namespace gw
