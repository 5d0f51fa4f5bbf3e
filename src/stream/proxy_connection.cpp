#include "stream/proxy_connection.hpp"

namespace gw {

ProxyConnection::ProxyConnection(PrivateComm& comm, int peer, const SlotRing& out,
                                 const SlotRing& in, Buffer slots)
    : comm_{comm}, peer_{peer}, out_{out}, in_{in}, slots_{std::move(slots)} {}

Buffer ProxyConnection::part_of(std::byte* slot, size_t size) const {
  Buffer part = slots_;
  part.range = {slot, size};
  return part;
}

bool ProxyConnection::advance() {
  if (stopped_) return false;
  const bool sent = send_full_slots();
  return receive_into_free_slots() || sent;
}

bool ProxyConnection::send_full_slots() {
  for (uint64_t use = sent_ + sending_.size();
       sending_.size() < out_.slot_count && is_ready(out_.semaphore(use, false)); ++use) {
    const kernel::SlotHeader header = out_.state(use).header;
    const Buffer part = part_of(out_.slot(use), std::min<size_t>(header.length, out_.slot_size));
    // An eager message would take a CUDA call to leave GPU memory, or to enter it.
    sending_.push_back(
        comm_.send(part, peer_, static_cast<int>(header.message), SendMode::revocable));
  }
  const bool any = !sending_.empty();
  for (; !sending_.empty() && sending_.front()->done(); sending_.pop_front()) {
    if (const auto& error = sending_.front()->outcome().error) throw Error{*error};

    post(out_.semaphore(sent_++, false));
  }
  return any;
}

bool ProxyConnection::receive_into_free_slots() {
  for (uint64_t use = received_ + receiving_.size();
       receiving_.size() < in_.slot_count && is_ready(in_.semaphore(use, true)); ++use) {
    receiving_.push_back(
        comm_.receive(part_of(in_.slot(use), in_.slot_size), peer_, GPUWIRE_ANY_TAG));
  }
  bool any = false;
  for (; !receiving_.empty() && receiving_.front()->test(); receiving_.pop_front()) {
    const Outcome& message = receiving_.front()->outcome();
    if (message.error) throw Error{*message.error};
    if (message.tag == failure_tag_)
      throw Error{GPUWIRE_ERR_PEER, "rank ", peer_, " has failed. Look for the error there."};
    in_.state(received_).header.message = static_cast<uint32_t>(message.tag);

    post(in_.semaphore(received_++, true));
    any = true;
  }
  return any;
}

void ProxyConnection::report_failure() {
  if (!std::exchange(stopped_, true))
    sending_.push_back(comm_.send({}, peer_, failure_tag_, SendMode::blocking));
}

bool ProxyConnection::received_all() const {
  return std::all_of(receiving_.begin(), receiving_.end(), std::mem_fn(&Request::test));
}

bool ProxyConnection::abandon_sends() const {
  for (const Pooled<Send>& send : sending_) {
    if (!send->done() && send->unmatched())
      send->fail(Error{GPUWIRE_ERR_PEER, "the message was never received."});
  }
  return std::all_of(sending_.begin(), sending_.end(), std::mem_fn(&Request::done));
}

}  // namespace gw
