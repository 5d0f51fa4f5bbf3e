#include "collective/direct.hpp"

namespace gw {
namespace {

constexpr auto kInput = static_cast<size_t>(Area::input);
constexpr auto kOutput = static_cast<size_t>(Area::output);

Event launch_chunk(Gpu& gpu, const kernel::Reduce& chunk) {
  if (chunk.sources > 1 || chunk.targets > 1 || kernel::is_padded(chunk.reduce_op.data_type))
    return gpu.reduce(chunk);
  return gpu.copy({chunk.to[0], chunk.from[0], chunk.size,
                   chunk.completion.leaves_gpu ? Direction::to_peer : Direction::within});
}

}  // namespace

bool DirectCollective::suits(const CollectiveCall& call, const Task& task, Team& team) {
  if (task.gpu == nullptr || team.size() == 1 ||
      team.size() > static_cast<int>(kernel::kMostSources) || team.tree().spans_nodes())
    return false;
  if (call.kind == CollectiveCall::alltoall) return !call.in_place;
  const bool has_form = call.kind <= CollectiveCall::allgather ||
                        call.kind == CollectiveCall::reduce ||
                        call.kind == CollectiveCall::allreduce || (call.scans() && !call.in_place);
  return has_form && !call.out.counts.given() && !task.areas[kInput].layout &&
         !task.areas[kOutput].layout;
}

DirectCollective::DirectCollective(Session& session, const Team& team, const CollectiveCall& call,
                                   const Task& task)
    : session_{session},
      team_{team},
      task_{task},
      kind_{call.kind},
      root_{call.root},
      in_place_{call.in_place},
      size_{task.areas[call.reduces() ? kInput : kOutput].range.size},
      // While one rank's links suffice, further launches would only add to the time.
      all_work_{kind_ == CollectiveCall::allgather || kind_ == CollectiveCall::alltoall ||
                call.scans() ||
                (size_ * (team.size() - 1) > 2 * MiB && (call.reduces() || team.size() > 2))} {
  usable_ = kind_ == CollectiveCall::alltoall ? alltoall_.emplace(session, team, task).usable()
                                              : export_areas();
  if (usable_) task.gpu->flush_remote_writes_for_peers();
}

bool DirectCollective::export_areas() {
  const Peer& next = session_.worker.peer(team_.peer((team_.rank() + 1) % team_.size()));
  for (const size_t area : {kInput, kOutput}) {
    const Buffer& buffer = task_.areas[area];
    if (buffer.range.size == 0 || (area == kInput && kind_ < CollectiveCall::reduce)) continue;
    ends_[area].side = Selector::side_of(buffer, next);
    const Route route =
        session_.selector().prepare_receive(buffer, next, Side{GPUWIRE_MEMORY_DEVICE}, ends_[area]);
    if (buffer.gpu == nullptr || route.transport != TransportId::ipc ||
        route.at_receiver != Staging::none)
      return false;
  }
  return true;
}

std::optional<RemoteBuffers> DirectCollective::buffers_for(int rank) const {
  if (!has_chunk(rank)) return std::nullopt;
  if (alltoall_) return RemoteBuffers{alltoall_->block_for(rank)};
  RemoteBuffers buffers{};
  Peer& peer = session_.worker.peer(team_.peer(rank));
  for (const size_t area : {kInput, kOutput}) {
    if (const MemHandle* handle = ends_[area].ref.get()) {
      buffers[area] = {task_.areas[area].range.begin(), size_,
                       peer.export_key(TransportId::ipc, *handle), task_.gpu->identity()};
    }
  }
  return buffers;
}

kernel::Reduce DirectCollective::map_chunk(const EarlyArrivals& arrivals) const {
  const int own = team_.rank();
  const bool gathers = kind_ == CollectiveCall::allgather;
  const bool split = all_work_ && kind_ < CollectiveCall::scan;
  const size_t length = gathers ? size_ / team_.size()
                        : split ? round_up(divide_up(size_, team_.size()), Schedule::kSlotAlignment)
                                : size_;
  const size_t offset = split ? std::min(own * length, size_) : 0;
  kernel::Reduce chunk{};
  chunk.size = std::min(length, size_ - offset);
  chunk.reduce_op = task_.reduce_op;
  const auto reach = [&](int rank, size_t area) {
    if (rank == own) return task_.areas[area].range.data + offset;
    Peer& peer = session_.worker.peer(team_.peer(rank));
    const RemoteBuffer& buffer = arrivals.buffers.at(peer.rank())[area];
    chunk.completion.leaves_gpu |= buffer.gpu != task_.gpu->identity();
    return buffer.map(peer, *task_.gpu) + offset;
  };
  if (kind_ >= CollectiveCall::scan) {
    const int terms = kind_ == CollectiveCall::scan ? own + 1 : own;
    for (int rank = 0; rank < terms; ++rank) chunk.from[chunk.sources++] = reach(rank, kInput);
    if (terms > 0) chunk.to[chunk.targets++] = reach(own, kOutput);
    if (terms == 0) chunk.size = 0;
    return chunk;
  }
  const int holder = gathers ? own : root_;
  for (int rank = 0; rank < team_.size(); ++rank) {
    if (kind_ >= CollectiveCall::reduce) {
      chunk.from[chunk.sources++] = reach(rank, kInput);
      if (kind_ == CollectiveCall::reduce && rank != root_) continue;
    } else if (rank == holder) {
      const bool from_input = gathers && !in_place_;
      chunk.from[chunk.sources++] =
          from_input ? task_.areas[kInput].range.data : reach(rank, kOutput);
      if (!from_input) continue;
    }
    chunk.to[chunk.targets++] = reach(rank, kOutput);
  }
  return chunk;
}

void DirectCollective::map(const EarlyArrivals& arrivals) {
  if (alltoall_) return alltoall_->map(arrivals);
  chunk_ = map_chunk(arrivals);
}

void DirectCollective::launch() {
  if (alltoall_) return alltoall_->launch();
  if (chunk_.size > 0) launched_ = launch_chunk(*task_.gpu, chunk_);
}

void DirectCollective::tell_all(CallId id, Report::Kind kind) const {
  for (int rank = 0; rank < team_.size(); ++rank) {
    if (rank != team_.rank())
      session_.worker.am().post(team_.peer(rank), kReportAm, Report{id, kind});
  }
}

std::vector<int> DirectCollective::awaited(const EarlyArrivals& arrivals) const {
  std::vector<int> peers;
  for (int rank = 0; rank < team_.size(); ++rank) {
    if (rank != team_.rank() && has_chunk(rank) &&
        std::ranges::count(arrivals.finished, team_.peer(rank)) == 0)
      peers.push_back(team_.peer(rank));
  }
  return peers;
}

DirectCollective::Result DirectCollective::advance(CallId id, const EarlyArrivals& arrivals) {
  const bool works = has_chunk(team_.rank());
  const unsigned others = (all_work_ ? team_.size() : 1) - (works ? 1 : 0);
  // A reduction may overwrite its terms, so then no chunk starts unless all can.
  const bool together =
      all_work_ && kind_ >= CollectiveCall::reduce && kind_ < CollectiveCall::scan;
  if (works && state_ == State::mapping) {
    const auto error = error_of([&] { map(arrivals); });
    if (error) warn_once("direct", cat("collectives take more steps: ", error->what()));
    unmapped_ = error.has_value();
    if (error || together) tell_all(id, error ? Report::refused : Report::mapped);
    state_ = error ? State::reported : State::await_mapped;
  }
  if (state_ == State::await_mapped && together && arrivals.reports[Report::refused] > 0) {
    tell_all(id, Report::refused);
    state_ = State::reported;
  }
  if (state_ == State::await_mapped && (!together || arrivals.reports[Report::mapped] == others)) {
    launch();
    state_ = State::working;
  }
  if (state_ == State::working && at_rest()) {
    tell_all(id, Report::done);
    if (!alltoall_) {
      Counters& counters = session_.worker.counters;
      counters.sent[GPUWIRE_PATH_IPC].add(chunk_.size * chunk_.targets);
      counters.wire_bytes[index_of(TransportId::ipc)] += chunk_.size * chunk_.targets;
    }
    state_ = State::reported;
  }
  if ((works && state_ != State::reported) ||
      arrivals.reports[Report::done] + arrivals.reports[Report::refused] < others) {
    return Result::pending;
  }
  const bool refused = arrivals.reports[Report::refused] > 0 || unmapped_;
  if (alltoall_ && !refused) alltoall_->count_messages();
  return refused ? Result::refused : Result::done;
}

}  // namespace gw
