#include "base/log.hpp"

#include <sys/utsname.h>

#include <atomic>
#include <cstdio>
#include <mutex>
#include <set>

namespace gw {
namespace {

std::atomic<LogLevel> current_level{LogLevel::warn};
std::atomic<int> own_rank{0};

}  // namespace

void configure_log(LogLevel level, int world_rank) {
  current_level = level;
  own_rank = world_rank;
}

bool logs(LogLevel level) { return level <= current_level.load(std::memory_order_relaxed); }

std::string host_name() {
  utsname names{};
  return uname(&names) == 0 ? names.nodename : "unknown";
}

void print_line(std::string_view text) {
  std::fputs(cat("[gpuwire ", host_name(), " rank ", own_rank.load(), "] ", text, '\n').c_str(),
             stderr);
}

bool first_time(std::string_view topic) {
  static std::mutex mutex;
  static std::set<std::string, std::less<>> seen;
  const std::lock_guard lock{mutex};
  return !seen.contains(topic) && seen.emplace(topic).second;
}

void warn_once(std::string_view topic, std::string_view text) {
  if (first_time(topic)) log(LogLevel::warn, text);
}

}  // namespace gw
