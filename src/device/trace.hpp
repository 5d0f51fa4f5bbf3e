// Ranges for Nsight Systems and other NVTX tools.
#pragma once

#include <cstdint>
#include <string>

#include "base/text.hpp"

namespace gw {

/// A range in the domain "gpuwire", which may end on another thread than it began.
class TraceRange {
 public:
  TraceRange() = default;
  template <class... Parts>
  explicit TraceRange(const Parts&... parts) {
    if (enabled()) begin(cat(parts...));
  }
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
  ~TraceRange() { end(); }

  /// False unless a tool was attached when the process started.
  static bool enabled() { return attached_; }
  /// Only if enabled(). Ends the last range first: NVTX cannot rename one.
  void begin(const std::string& name);
  void end() {
    if (open_) close();
  }

 private:
  void close();

  static const bool attached_;
  bool open_ = false;
  uint64_t id_ = 0;
};

}  // namespace gw
