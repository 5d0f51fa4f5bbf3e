#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/text.hpp"

namespace gw {

enum class LogLevel : uint8_t { off, warn, info, debug };

void configure_log(LogLevel level, int world_rank);
bool logs(LogLevel level);
std::string host_name();
/// Writes one line to stderr, with the rank and the host, whatever the level.
void print_line(std::string_view text);
/// True the first time that this process asks about `topic`.
bool first_time(std::string_view topic);
/// Warns the first time that this process sees `topic`.
void warn_once(std::string_view topic, std::string_view text);

template <class... Parts>
void log(LogLevel level, const Parts&... parts) {
  if (logs(level)) print_line(cat(level == LogLevel::warn ? "warning: " : "", parts...));
}

}  // namespace gw
