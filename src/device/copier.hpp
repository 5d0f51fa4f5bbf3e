#pragma once

#include <array>

#include "device/context.hpp"
#include "device/gpu.hpp"
#include "device/kernels/copy.hpp"

namespace gw {

/// Runs the copies of one GPU: small ones batched into one kernel, large ones on a stream for
/// each direction, so that PCIe works both ways at once.
class Copier {
 public:
  /// The context must be current.
  Copier(Gpu& gpu, const ContextLife& life, Counters& counters);

  Fence copy(const Copy& copy);
  void flush(Clock::time_point now);

 private:
  /// A stream, and the flag on which it counts its finished work.
  struct Lane {
    CudaOwner<CUstream> stream;
    std::atomic<uint32_t>* flag = nullptr;
    uint32_t* finished_blocks = nullptr;
    uint32_t issued = 0;
  };
  enum LaneName : uint8_t { kSmall, kLarge, kToHost, kFromHost, kLaneCount };

  Fence add_to_batch(const Copy& copy);
  Fence copy_by_engine(Lane& lane, const Copy& copy);
  void launch_batch();
  template <class Arguments>
  void launch(Lane& lane, CUfunction function, Arguments& arguments, uint32_t blocks);
  void look_for_faults();

  const ContextLife& life_;
  Counters& counters_;
  Owned flags_;
  Owned flags_pinned_;
  Owned block_counts_;
  CudaOwner<CUmodule> module_;
  CUfunction copy_one_ = nullptr;
  CUfunction copy_many_ = nullptr;
  std::array<Lane, kLaneCount> lanes_;
  kernel::CopyMany batch_{};
  Copy latest_{};
  bool batch_leaves_gpu_ = false;
  uint32_t batch_blocks_ = 0;
  Metronome fault_check_{std::chrono::milliseconds{100}};
  std::optional<Error> failure_;
};

}  // namespace gw
