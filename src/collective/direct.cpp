#include "collective/direct.hpp"

namespace gw {
namespace {

/// While one rank's links suffice, further launches would only add to the time.
bool needs_all_ranks(const CollectiveCall& call, const Task& task, int ranks) {
  return call.kind == CollectiveCall::allgather || call.kind == CollectiveCall::alltoall ||
         call.scans() ||
         (DirectChunk::size_of(call, task) * (ranks - 1) > 2 * MiB &&
          (call.reduces() || ranks > 2));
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
  return has_form && !call.out.counts.given() &&
         !task.areas[static_cast<size_t>(Area::input)].layout &&
         !task.areas[static_cast<size_t>(Area::output)].layout;
}

DirectCollective::DirectCollective(Session& session, const Team& team, const CollectiveCall& call,
                                   const Task& task)
    : session_{session},
      team_{team},
      root_{call.root},
      all_work_{needs_all_ranks(call, task, team.size())},
      starts_together_{all_work_ && call.reduces() && !call.scans()} {
  if (call.kind == CollectiveCall::alltoall) {
    copies_ = &kinds_of_copies_.emplace<DirectAlltoall>(session, team, task);
  } else {
    copies_ = &kinds_of_copies_.emplace<DirectChunk>(session, team, task, call, all_work_);
  }
  usable_ = copies_->prepare();
  if (usable_) task.gpu->flush_remote_writes_for_peers();
}

std::optional<RemoteBuffers> DirectCollective::buffers_for(int rank) const {
  return has_work(rank) ? std::optional{copies_->buffers_for(rank)} : std::nullopt;
}

void DirectCollective::tell_all(CallId id, Report::Kind kind, const Event& end) const {
  Worker& worker = session_.worker;
  for (int rank = 0; rank < team_.size(); ++rank) {
    if (rank == team_.rank()) continue;
    const int peer = team_.peer(rank);
    worker.am().post(peer, kReportAm, Report{id, kind, worker.transports.node.share(peer, end)});
  }
}

std::vector<int> DirectCollective::awaited(const EarlyArrivals& arrivals) const {
  std::vector<int> peers;
  for (int rank = 0; rank < team_.size(); ++rank) {
    if (rank == team_.rank() || !has_work(rank)) continue;
    const auto last = std::ranges::find(arrivals.last_reports, team_.peer(rank), &LastReport::peer);
    if (last == arrivals.last_reports.end() || !last->end.passed())
      peers.push_back(team_.peer(rank));
  }
  return peers;
}

void DirectCollective::advance_own(CallId id, const EarlyArrivals& arrivals) {
  if (state_ == State::mapping) {
    const auto error = error_of([&] { copies_->map(arrivals); });
    if (error) warn_once("direct", cat("collectives take more steps: ", error->what()));
    unmapped_ = error.has_value();
    if (error || starts_together_) tell_all(id, error ? Report::refused : Report::mapped);
    state_ = error ? State::reported : State::await_mapped;
  }
  if (state_ == State::await_mapped && starts_together_ && arrivals.any_refused) {
    tell_all(id, Report::refused);
    state_ = State::reported;
  }
  if (state_ == State::await_mapped && (!starts_together_ || arrivals.mapped + 1 == team_.size())) {
    const std::optional<Event> end = copies_->launch();
    // The others can then watch the copy themselves, and do not depend on this rank's next call.
    const bool shared =
        end && session_.worker.transports.node.shares_with(team_.peer(team_.rank() == 0 ? 1 : 0));
    if (shared) tell_all(id, Report::done, *end);
    state_ = shared ? State::reported : State::working;
  }
  if (state_ == State::working && at_rest()) {
    tell_all(id, Report::done);
    state_ = State::reported;
  }
}

DirectCollective::Result DirectCollective::advance(CallId id, const EarlyArrivals& arrivals) {
  const bool works = has_work(team_.rank());
  if (works) advance_own(id, arrivals);
  const int others = (all_work_ ? team_.size() : 1) - (works ? 1 : 0);
  if ((works && (state_ != State::reported || !at_rest())) ||
      std::ranges::count_if(arrivals.last_reports, &Event::passed, &LastReport::end) < others) {
    return Result::pending;
  }
  if (arrivals.any_refused || unmapped_) return Result::refused;
  if (works) copies_->count_messages();
  return Result::done;
}

}  // namespace gw
