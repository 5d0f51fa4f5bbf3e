#include "collective/direct_chunk.hpp"

namespace gw {
namespace {

constexpr auto kInput = static_cast<size_t>(Area::input);
constexpr auto kOutput = static_cast<size_t>(Area::output);

}  // namespace

DirectChunk::DirectChunk(Session& session, const Team& team, const Task& task,
                         const CollectiveCall& call, bool all_work)
    : DirectCopies{session, team, task},
      kind_{call.kind},
      root_{call.root},
      in_place_{call.in_place},
      all_work_{all_work},
      size_{size_of(call, task)} {}

size_t DirectChunk::size_of(const CollectiveCall& call, const Task& task) {
  return task.areas[call.reduces() ? kInput : kOutput].range.size;
}

bool DirectChunk::prepare() {
  const Peer& next = peer_of((team_.rank() + 1) % team_.size());
  return std::ranges::all_of(std::array{kInput, kOutput}, [&](size_t area) {
    const Buffer& buffer = task_.areas[area];
    return buffer.range.size == 0 || (area == kInput && kind_ < CollectiveCall::reduce) ||
           try_export(buffer, next, ends_[area]);
  });
}

RemoteBuffers DirectChunk::buffers_for(int rank) const {
  RemoteBuffers buffers{};
  for (const size_t area : {kInput, kOutput}) {
    if (ends_[area].ref.get() != nullptr)
      buffers[area] = describe_for(rank, {task_.areas[area].range.data, size_}, ends_[area]);
  }
  return buffers;
}

void DirectChunk::map(const EarlyArrivals& arrivals) {
  const int own = team_.rank();
  const bool gathers = kind_ == CollectiveCall::allgather;
  const bool split = all_work_ && kind_ < CollectiveCall::scan;
  const size_t length = gathers ? size_ / team_.size()
                        : split ? round_up(divide_up(size_, team_.size()), Schedule::kSlotAlignment)
                                : size_;
  const size_t offset = split ? std::min(own * length, size_) : 0;
  chunk_.size = std::min(length, size_ - offset);
  chunk_.reduce_op = task_.reduce_op;
  const auto reach = [&](int rank, size_t area) {
    if (rank == own) return task_.areas[area].range.data + offset;
    Peer& peer = peer_of(rank);
    const RemoteBuffer& buffer = arrivals.buffers.at(peer.rank())[area];
    if (buffer.size != size_) throw_malformed("a proposal");
    chunk_.completion.leaves_gpu |= buffer.gpu != task_.gpu->identity();
    return buffer.map(peer, *task_.gpu) + offset;
  };
  if (kind_ >= CollectiveCall::scan) {
    const int terms = kind_ == CollectiveCall::scan ? own + 1 : own;
    for (int rank = 0; rank < terms; ++rank) chunk_.from[chunk_.sources++] = reach(rank, kInput);
    if (terms > 0) chunk_.to[chunk_.targets++] = reach(own, kOutput);
    if (terms == 0) chunk_.size = 0;
    return;
  }
  const int holder = gathers ? own : root_;
  for (int rank = 0; rank < team_.size(); ++rank) {
    if (kind_ >= CollectiveCall::reduce) {
      chunk_.from[chunk_.sources++] = reach(rank, kInput);
      if (kind_ == CollectiveCall::reduce && rank != root_) continue;
    } else if (rank == holder) {
      const bool from_input = gathers && !in_place_;
      chunk_.from[chunk_.sources++] =
          from_input ? task_.areas[kInput].range.data : reach(rank, kOutput);
      if (!from_input) continue;
    }
    chunk_.to[chunk_.targets++] = reach(rank, kOutput);
  }
}

std::optional<Event> DirectChunk::launch() {
  if (chunk_.size == 0) return launched_;
  if (chunk_.sources > 1 || chunk_.targets > 1 || kernel::is_padded(chunk_.reduce_op.data_type))
    return launched_ = task_.gpu->reduce(chunk_);
  const Direction direction = chunk_.completion.leaves_gpu ? Direction::to_peer : Direction::within;
  return launched_ = task_.gpu->copy({chunk_.to[0], chunk_.from[0], chunk_.size, direction});
}

void DirectChunk::count_messages() const {
  Counters& counters = session_.worker.counters;
  counters.sent[GPUWIRE_PATH_IPC].add(chunk_.size * chunk_.targets);
  counters.wire_bytes[index_of(TransportId::ipc)] += chunk_.size * chunk_.targets;
}

}  // namespace gw
