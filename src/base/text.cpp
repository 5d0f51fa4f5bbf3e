#include "base/text.hpp"

#include <array>
#include <cctype>
#include <cmath>
#include <system_error>

namespace gw {

std::string normalized(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  std::string result{text.substr(first, text.find_last_not_of(kSpace) - first + 1)};
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  std::istringstream in{std::string{text}};
  for (std::string part; std::getline(in, part, separator);) parts.push_back(part);
  return parts;
}

std::string join(std::span<const std::string_view> words, std::string_view separator) {
  std::string result;
  for (const std::string_view word : words) {
    if (!result.empty()) result += separator;
    result += word;
  }
  return result;
}

std::string errno_text(int error) { return std::generic_category().message(error); }

std::string size_text(size_t size) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  auto value = static_cast<double>(size);
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  return cat(std::round(value * 100) / 100, ' ', kUnits[unit]);
}

}  // namespace gw
