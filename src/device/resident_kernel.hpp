#pragma once

#include "device/context.hpp"
#include "device/kernels/resident.hpp"
#include "device/stay_predictor.hpp"

namespace gw {

/// The CPU's end of the resident kernel, which serves a small copy several times as quickly as a
/// launch does. But the program cannot wait for the whole GPU while it stays. Needs the Copier's
/// lock.
class ResidentKernel {
 public:
  struct Parts {
    const ContextLife& life;
    ProcessCounters& counters;
    CUfunction function;
    CUstream stream;
    kernel::OrderRing* ring;
    kernel::ResidentState* state;
    std::atomic<uint32_t>& flag;
    uint32_t& issued;
  };

  explicit ResidentKernel(const Parts& parts) : parts_{parts} {}

  /// False if the caller should launch a kernel of its own. Otherwise the flag will reach `issued`.
  bool try_order(kernel::Order order, ResidentUse use);
  /// Starts the kernel ahead of an order, if that is likely to pay.
  void on_wait(ResidentUse use);
  /// For each poll while is_awake().
  void on_poll(Clock::time_point now);
  void on_burst() { predictor_.on_burst(); }
  /// After a launch or another slow call of ours.
  void on_return() { predictor_.on_return(Clock::now()); }
  /// Needs no lock.
  bool is_awake() const { return awake_.load(std::memory_order_relaxed); }

 private:
  bool is_running() const;
  void launch(const kernel::Order& first);

  Parts parts_;
  StayPredictor predictor_;
  uint32_t launches_ = 0;
  bool dismissed_ = true;
  std::atomic<bool> awake_{false};
  Clock::time_point last_heartbeat_;
};

}  // namespace gw
