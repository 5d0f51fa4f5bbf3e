#include "transport/active_messages.hpp"

namespace gw {

ActiveMessages::Peer& ActiveMessages::peer_of(int rank) {
  if (!peers_[rank]) peers_[rank] = std::make_unique<Peer>(Peer{rank});
  return *peers_[rank];
}

void ActiveMessages::prefer(int peer, Endpoint& endpoint) {
  if (peer_of(peer).preferred == nullptr) peer_of(peer).preferred = &endpoint;
}

void ActiveMessages::append(int rank, AmId id, Bytes head, Bytes tail) {
  if (!open_) return;
  Peer& peer = peer_of(rank);
  if (peer.posted.empty()) unsubmitted_.push_back(&peer);
  const Frame frame{id, static_cast<uint32_t>(head.size() + tail.size())};
  for (const Bytes part : {bytes_of(frame), head, tail})
    peer.posted.insert(peer.posted.end(), part.begin(), part.end());
}

void ActiveMessages::submit() {
  for (; !deferred_ && !to_repeat_.empty(); to_repeat_.pop_back())
    repeat(to_repeat_.back().first, to_repeat_.back().second);
  for (; !unsubmitted_.empty(); unsubmitted_.pop_back()) submit(*unsubmitted_.back());
}

/// Nothing stays behind: the program may not call again while a peer waits for one of these.
void ActiveMessages::submit(Peer& peer) {
  const auto try_to_send = [&](Endpoint& endpoint, Bytes& rest, bool any_size) {
    const size_t most = endpoint.max_am() - sizeof(PacketHeader);
    size_t size = rest.size() <= most ? rest.size() : 0;
    while (size < rest.size()) {
      Bytes next = rest.subspan(size);
      const size_t end = size + sizeof(Frame) + take<Frame>(next).size;
      if (end > most && (size > 0 || !any_size)) break;
      size = end;
    }
    if (size == 0 ||
        !endpoint.am(bytes_of(PacketHeader{peer.sent}), local_of(rest.first(size)), nullptr)) {
      return false;
    }
    ++peer.sent;
    rest = rest.subspan(size);
    return true;
  };
  for (Bytes rest = peer.posted; !rest.empty();) {
    if (peer.preferred == nullptr || !try_to_send(*peer.preferred, rest, false))
      try_to_send(fallback_->endpoint(peer.rank), rest, true);
  }
  peer.posted.clear();
}

void ActiveMessages::repeat(int peer, Bytes packet) {
  if (deferred_) return to_repeat_.push_back({peer, {packet.begin(), packet.end()}});
  const auto header = take<PacketHeader>(packet);
  if (open_ && header.sequence != kUnordered)
    fallback_->endpoint(peer).am(bytes_of(header), local_of(packet), nullptr);
}

void ActiveMessages::deliver(int rank, Bytes packet, ReceiveBuffer* buffer) {
  if (!open_) return;
  const uint64_t sequence = take<PacketHeader>(packet).sequence;
  if (sequence == kUnordered) return dispatch(rank, packet, buffer);
  Peer& peer = peer_of(rank);
  if (sequence < peer.delivered) return;  // It has been repeated.
  if (sequence != peer.delivered) {
    peer.ahead[sequence].assign(packet.begin(), packet.end());
    return;
  }
  dispatch(rank, packet, nullptr);
  for (++peer.delivered; !peer.ahead.empty() && peer.ahead.begin()->first == peer.delivered;
       ++peer.delivered) {
    dispatch(rank, peer.ahead.extract(peer.ahead.begin()).mapped(), nullptr);
  }
}

void ActiveMessages::dispatch(int peer, Bytes frames, ReceiveBuffer* buffer) {
  while (!frames.empty()) {
    const auto frame = take<Frame>(frames);
    if (frame.id >= kAmIds || frame.size > frames.size()) throw_malformed("a control message");
    AmMessage message{peer, frames.first(frame.size), buffer};
    if (handlers_[frame.id]) handlers_[frame.id](message);
    frames = frames.subspan(frame.size);
  }
}

}  // namespace gw
