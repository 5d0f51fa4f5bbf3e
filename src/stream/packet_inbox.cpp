#include "stream/packet_inbox.hpp"

#include <algorithm>

namespace gw {

bool PacketInbox::has_room() const {
  return passed_ < delivered_.slot_count || delivered_.is_emptied(passed_ - delivered_.slot_count);
}

void PacketInbox::deliver(std::span<const std::byte> packet) {
  std::copy(packet.begin(), packet.end(), delivered_.slot(passed_));
  delivered_.word(passed_) = delivered_.full_value(passed_);
  ++passed_;
}

bool PacketInbox::advance() {
  const uint64_t before = taken_ + passed_;
  for (; !held_.empty() && has_room(); held_.pop_front()) {
    deliver(held_.front());
    held_bytes_ -= held_.front().size();
  }
  for (size_t i = 0; i < arrived_.slot_count && held_bytes_ < limit_ && arrived_.is_full(taken_);
       ++i) {
    using kernel::abi::Packet;
    const size_t size =
        sizeof(Packet) + reinterpret_cast<const Packet*>(arrived_.slot(taken_))->size;
    const std::span<const std::byte> packet{arrived_.slot(taken_),
                                            std::min(size, arrived_.slot_size)};
    if (held_.empty() && has_room()) {
      deliver(packet);
    } else {
      held_bytes_ += held_.emplace_back(packet.begin(), packet.end()).size();
    }
    arrived_.word(taken_) = arrived_.emptied_value(taken_);
    ++taken_;
  }
  return taken_ + passed_ != before;
}

}  // namespace gw
