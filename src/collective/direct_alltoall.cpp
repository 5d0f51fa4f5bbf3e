#include "collective/direct_alltoall.hpp"

namespace gw {

bool DirectAlltoall::prepare() {
  const auto actions = task_.schedule.actions();
  // It ends only with the reports of all ranks, so in a sparse call it would add waits.
  const auto with_others = std::ranges::count_if(
      actions, [&](const auto& action) { return action.peer != team_.rank(); });
  return with_others == int64_t{2} * (team_.size() - 1) &&
         std::ranges::all_of(actions, [this](const auto& action) { return prepare_block(action); });
}

bool DirectAlltoall::prepare_block(const Schedule::Action& action) {
  const Buffer block =
      task_.areas[static_cast<size_t>(action.place.area)].part(action.place.offset, action.size);
  const Peer& peer = peer_of(action.peer);
  const Side side = Selector::side_of(block, peer);
  if (block.kind() != GPUWIRE_MEMORY_DEVICE || block.layout ||
      !takes_ipc(side, peer.link(), session_.worker.settings))
    return false;
  Pair& pair = pairs_[action.peer];
  const bool sends = action.kind == Schedule::Action::send;
  (sends ? pair.out : pair.in) = block.range;
  return !sends || peer.link().self || try_export(block, peer, pair.exported);
}

RemoteBuffers DirectAlltoall::buffers_for(int rank) const {
  return {describe_for(rank, pairs_[rank].out, pairs_[rank].exported)};
}

void DirectAlltoall::map(const EarlyArrivals& arrivals) {
  for (int rank = 0; rank < team_.size(); ++rank) {
    Pair& pair = pairs_[rank];
    Peer& peer = peer_of(rank);
    const RemoteBuffer sent =
        peer.link().self ? RemoteBuffer{pair.out.begin(), pair.out.size, 0, task_.gpu->identity()}
                         : arrivals.buffers.at(peer.rank()).front();
    if (sent.size != pair.in.size) {
      throw Error{GPUWIRE_ERR_ARGUMENT,
                  cat("rank ", peer.rank(), " sends ", sent.size, " bytes in an Alltoall, but ",
                      pair.in.size, " are expected.")};
    }
    if (sent.size == 0) continue;
    pair.copy = {pair.in.data, peer.link().self ? pair.out.data : sent.map(peer, *task_.gpu),
                 sent.size,
                 sent.gpu == task_.gpu->identity() ? Direction::within : Direction::to_peer};
  }
}

std::optional<Event> DirectAlltoall::launch() {
  // Each rank starts with another peer, so that they do not all read from one GPU.
  for (int i = 0; i < team_.size(); ++i) {
    Pair& pair = pairs_[(team_.rank() + i) % team_.size()];
    if (pair.in.size > 0) pair.copied = task_.gpu->copy(pair.copy);
  }
  return std::nullopt;
}

bool DirectAlltoall::at_rest() const {
  return std::ranges::all_of(pairs_, [](const Pair& pair) { return pair.copied.passed(); });
}

void DirectAlltoall::count_messages() const {
  Counters& counters = session_.worker.counters;
  for (const Pair& pair : pairs_) {
    counters.wire_bytes[index_of(TransportId::ipc)] += pair.out.size;
    if (pair.out.size > 0) counters.sent[GPUWIRE_PATH_IPC].add(pair.out.size);
    if (pair.in.size > 0) counters.received[GPUWIRE_PATH_IPC].add(pair.in.size);
  }
}

}  // namespace gw
