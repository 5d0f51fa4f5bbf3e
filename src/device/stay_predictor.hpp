#pragma once

#include <algorithm>
#include <utility>

#include "base/units.hpp"

namespace gw {

/// Guesses whether another small copy will follow before the program computes again, which is when
/// the resident kernel should stay. Copies come in runs, and a solver's runs are all alike.
class StayPredictor {
 public:
  /// For each poll. The library is not called while the program does anything else.
  void on_poll(Clock::time_point now) {
    if (now - last_call_ > kLongestAbsence) {
      end_run();
      wait_end_ = {};
    }
    last_call_ = std::max(last_call_, now);
  }

  /// For time in the driver, which is no absence.
  void on_return(Clock::time_point now) { last_call_ = now; }

  /// True if the kernel should stay after this copy.
  bool on_copy(Clock::time_point now) {
    on_poll(now);
    if (now - last_copy_ > kLongestWait) end_run();
    last_copy_ = now;
    if (now <= std::exchange(wait_end_, {})) wait_has_paid_ = true;
    calm_copies_ = std::min(calm_copies_ + 1, kCalm);
    return ++length_ != last_length_ && calm_copies_ == kCalm;
  }

  /// A receive begins to wait. True if the kernel should start now: the wait before it soon ended
  /// in a copy.
  bool on_wait(Clock::time_point now) {
    on_poll(now);
    if (now <= wait_end_) return false;
    wait_end_ = now + kLongestReceive;
    return std::exchange(wait_has_paid_, false) && calm_copies_ == kCalm;
  }

  /// More copies have come at once than the resident kernel holds. One launch serves those better.
  void on_burst() { calm_copies_ = 0; }

  bool expects_copy(Clock::time_point now) const {
    return now <= wait_end_ || (length_ > 0 && now - last_copy_ <= kLongestWait);
  }

 private:
  /// Less than a launch and a wait for it take.
  static constexpr std::chrono::microseconds kLongestAbsence{5};
  static constexpr std::chrono::microseconds kLongestWait{100};
  /// After this, a launch adds little to the wait.
  static constexpr std::chrono::microseconds kLongestReceive{250};

  static constexpr unsigned kCalm = 16;

  void end_run() {
    if (length_ > 0) last_length_ = std::exchange(length_, 0);
  }

  Clock::time_point last_call_;
  Clock::time_point last_copy_;
  Clock::time_point wait_end_;
  bool wait_has_paid_ = false;
  unsigned calm_copies_ = kCalm;
  uint64_t length_ = 0;
  uint64_t last_length_ = 1;
};

}  // namespace gw
