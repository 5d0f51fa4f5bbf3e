#pragma once

#include "collective/call.hpp"
#include "collective/scratch.hpp"
#include "collective/team.hpp"
#include "stream/queue.hpp"

namespace gw {

/// Allreduce on a CUDA stream. A short one is a single kernel if all the ranks map each other.
/// Otherwise it is the usual schedule, with a queue for its transfers.
class Reducer {
 public:
  /// Collective, without the lock. The team must span the session.
  Reducer(Session& session, Proxy& proxy, Team& team);

  ChannelSet& channels() { return queue_->channels(); }
  /// Without the lock.
  void enqueue(const CollectiveCall& call, void* stream);

 private:
  void prepare_direct(const Communicator& comm);
  void enqueue_direct(const UserStream& stream, Range in, std::byte* out,
                      kernel::ReduceOp reduce_op);

  const Tree* tree_ = nullptr;
  std::optional<Scratch> scratch_;
  uint64_t fragment_size_ = 0;
  size_t largest_direct_ = 0;
  std::optional<Queue> queue_;
  std::optional<kernel::Allreduce> direct_;  ///< What all calls have in common.
  std::mutex mutex_;
  uint32_t started_ = 0;  ///< The calls outside graphs.
  void* last_stream_ = nullptr;
  CaptureOrder capture_order_;
};

}  // namespace gw
