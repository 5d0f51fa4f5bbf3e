#pragma once

#include <deque>
#include <span>
#include <vector>

#include "stream/slot_ring.hpp"

namespace gw {

/// Takes a channel's packets as they arrive, and passes them on as this rank's kernels wait for
/// them. So a put ends even if its target is not waiting. Needs the proxy's lock.
class PacketInbox {
 public:
  /// Beyond `limit` bytes that no kernel has taken, the sender waits.
  PacketInbox(const SlotRing& arrived, const SlotRing& delivered, size_t limit)
      : arrived_{arrived}, delivered_{delivered}, limit_{limit} {}

  /// True if anything moved.
  bool advance();

 private:
  bool has_room() const;
  void deliver(std::span<const std::byte> packet);

  const SlotRing& arrived_;
  const SlotRing& delivered_;
  size_t limit_;
  uint64_t taken_ = 0;
  uint64_t passed_ = 0;
  std::deque<std::vector<std::byte>> held_;
  size_t held_bytes_ = 0;
};

}  // namespace gw
