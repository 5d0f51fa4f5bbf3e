#pragma once

#include <gpuwire/stream.h>

#include "stream/channel_set.hpp"

namespace gw {

/// What two ranks compare in order to find that their sizes differ.
inline uint32_t digest_of(uint64_t size) { return static_cast<uint32_t>(size % UINT32_MAX); }

/// A graph's kernels count their uses as they run, so those on the same slots must run in order.
class CaptureOrder {
 public:
  /// Throws if an earlier call of the same capture has been on another stream.
  void require(const UserStream& stream, const char* what);

 private:
  UserStream last_;
};

/// Sends and receives that are ordered on CUDA streams, and matched by their order for each peer.
class Queue {
 public:
  /// Collective, without the lock. The last two are for ChannelSet::Params.
  Queue(Session& session, Proxy& proxy, std::span<const int> peers, const char* name = "queue",
        size_t shared_size = 0);

  ChannelSet& channels() { return *channels_; }
  /// Without the lock. Either checks and queues all of them, or throws and queues none.
  void enqueue(std::span<const gpuwire_transfer> transfers, void* stream);
  /// The same for transfers whose buffers have been checked. They are not counted.
  void enqueue_checked(std::span<const gpuwire_transfer> transfers, const UserStream& stream);

 private:
  /// What fits in one slot.
  struct Part {
    const gpuwire_transfer* transfer;
    size_t offset;
    size_t round;  ///< Its place among the group's parts on the same slots.
  };
  struct Captured {
    uint64_t first_use;
    CaptureOrder order{};
  };

  void enqueue_part(const Part& part, const UserStream& stream);

  std::optional<ChannelSet> channels_;
  std::mutex mutex_;
  std::vector<Part> parts_;
  std::map<const SlotRing*, Captured> captured_;  ///< The rings that a graph has ever used.
};

}  // namespace gw
