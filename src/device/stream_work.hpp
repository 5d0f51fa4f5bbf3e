#pragma once

#include <span>

#include "device/gpu.hpp"
#include "device/kernels/plan_copy.hpp"

namespace gw {

/// Work that goes on the program's own streams. Any thread may call, without the worker's lock:
/// a full launch queue blocks the caller, and nothing that would drain it may wait for that.
class StreamWork {
 public:
  virtual ~StreamWork() = default;

  /// A kernel that spins is quickest, but holds some of the GPU meanwhile.
  virtual void enqueue(void* stream, const kernel::PlanCopy& op) = 0;
  /// The same for one semaphore and one contiguous copy, by a copy engine.
  virtual void enqueue(void* stream, const kernel::PlanCopy& op, const Copy& copy) = 0;
  virtual void enqueue(void* stream, const kernel::Reduce& reduce) = 0;
  virtual void wait_for(void* stream, const kernel::Semaphore& semaphore) = 0;
  virtual void store(void* stream, uint32_t* word, uint32_t value) = 0;
  virtual bool is_capturing(void* stream) = 0;
  /// A copy in GPU memory, in place by the time that this returns.
  virtual Owned upload(std::span<const std::byte> bytes) = 0;
  /// Waits for all the streams of the context.
  virtual void synchronize() = 0;
};

/// One copy as a segment of a kernel, and its number of tiles. `runs` is the layout's in GPU
/// memory.
std::pair<kernel::StridedSegment, uint32_t> segment_of(const Copy& copy, const kernel::Run* runs);

}  // namespace gw
