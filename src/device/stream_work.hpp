#pragma once

#include <span>

#include "device/gpu.hpp"
#include "device/kernels/stream_ops.hpp"

namespace gw {

/// One of the program's streams, at the time of a call.
struct UserStream {
  void* handle = nullptr;
  std::optional<uint64_t> capture;  ///< Unique to the graph that is being captured.
};

/// Work that goes on the program's own streams. Any thread may call, without the worker's lock:
/// a full launch queue blocks the caller, and nothing that would drain it may wait for that.
class StreamWork {
 public:
  virtual ~StreamWork() = default;

  virtual UserStream inspect(void* stream) = 0;
  virtual void launch(const UserStream& stream, uint32_t blocks, const kernel::SlotCopy& op) = 0;
  virtual void launch(const UserStream& stream, uint32_t blocks, const kernel::PlanCopy& op) = 0;
  virtual void launch(const UserStream& stream, uint32_t blocks, const kernel::ChannelOp& op) = 0;
  virtual void launch(const UserStream& stream, uint32_t blocks, const kernel::Allreduce& op) = 0;
  virtual void launch(const UserStream& stream, uint32_t blocks, const kernel::Reduce& op) = 0;
  /// By a copy engine.
  virtual void copy(const UserStream& stream, std::byte* to, const std::byte* from,
                    size_t size) = 0;
  /// Slower than a kernel that spins, but it holds none of the GPU meanwhile.
  virtual void wait_for(const UserStream& stream, const kernel::Condition& condition) = 0;
  virtual void store(const UserStream& stream, uint32_t* word, uint32_t value) = 0;

  /// A copy in new GPU memory, in place by the time that this returns. `spare` bytes follow it.
  virtual Owned upload(std::span<const std::byte> bytes, size_t spare = 0) = 0;
  /// Waits for all the streams of the context.
  virtual void synchronize() = 0;
};

/// One copy as a segment of a kernel, and its number of tiles. `runs` is the layout's in GPU
/// memory.
std::pair<kernel::StridedSegment, uint32_t> segment_of(const Copy& copy, const kernel::Run* runs);

}  // namespace gw
