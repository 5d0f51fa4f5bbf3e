#include "collective/collective.hpp"

namespace gw {

Collective::Collective(std::shared_ptr<Team> team, const char* name, const CollectiveCall& call,
                       Fallback fallback)
    : Request{team->teams_.session().worker},
      team_{std::move(team)},
      session_{team_->teams_.session()},
      name_{name},
      call_{call},
      fallback_{std::move(fallback)} {
  Teams& teams = team_->teams_;
  session_.worker.check_health();
  // Staging accepts more than a task does, such as blocks in several allocations.
  const bool invited = team_->is_invited();
  if (teams.enabled() &&
      error_of([&] { task_ = task_for(call, team_->tree(), session_.worker.gpus(), invited); })) {
    call.check_blocks(session_.worker.gpus());
  }
  const size_t fragment_size = task_ ? reserve_scratch() : 0;
  if (fragment_size > 0 && team_->started_ >= team_->no_direct_until_ &&
      DirectCollective::suits(call, *task_, *team_) &&
      !direct_.emplace(session_, *team_, call, *task_).usable()) {
    direct_.reset();
  }
  enqueue();
  propose(fragment_size);
}

Collective::Collective(std::shared_ptr<Team> team, const char* name, const CollectiveCall& call,
                       const AgreedTask& agreed)
    : Request{team->teams_.session().worker},
      team_{std::move(team)},
      session_{team_->teams_.session()},
      name_{name},
      call_{call},
      task_{agreed.task},
      scratch_{agreed.scratch} {
  session_.worker.check_health();
  for (const Buffer& area : task_->areas) area.await_blocking_copies();
  if (agreed.direct && team_->started_ >= team_->no_direct_until_ &&
      !direct_.emplace(session_, *team_, call, *task_).usable())
    direct_.reset();
  enqueue();
  // There the proposals also tell that the buffers are ready.
  if (agreed.direct) {
    propose(agreed.fragment_size);
    return;
  }
  arrivals_->merge({id_, agreed.fragment_size, 0, 0, 0, 1});
  state_ = State::agreed;
  worker().poll(Clock::now());
}

void Collective::enqueue() {
  Teams& teams = team_->teams_;
  id_ = {team_->id_, team_->started_ + 1};
  arrivals_ = teams.arrivals_for(id_);
  ++team_->started_;
  if (std::find(teams.busy_.begin(), teams.busy_.end(), team_.get()) == teams.busy_.end())
    teams.busy_.push_back(team_.get());
  team_->queue_.push_back(this);
  worker().mark_busy();
  if (TraceRange::enabled()) trace_.begin(text() + ": waiting");
}

void Collective::propose(size_t fragment_size) {
  // A rank without bytes counts as one with a GPU if it has come uninvited.
  on_host_ = !task_ || (task_->gpu == nullptr && lies_on_host(call_, worker().gpus()));
  agreement_.emplace(session_.worker.am(), *team_, *arrivals_,
                     Proposal{id_, fragment_size, task_ ? task_->signature : 0, 0,
                              direct_ ? 1U : 0U, on_host_ ? 0U : 1U},
                     direct_ ? &*direct_ : nullptr);
  // The program may not call again for a long time, and the others need its proposal.
  worker().poll(Clock::now());
}

Collective::~Collective() {
  if (arrivals_ != nullptr) {
    std::erase(team_->queue_, this);
    team_->teams_.arrivals_.erase(id_);
  }
  // A collective cannot be cancelled, so the MPI may still write to the copies.
  if (state_ == State::with_mpi)
    static_cast<void>(stage_.release());  // NOLINT(bugprone-unused-return-value)
}

std::string Collective::text() const {
  const size_t size = task_ ? std::max(task_->areas[0].range.size, task_->result_size) : 0;
  return cat(call_.name(), " over ", team_->size(), " ranks",
             task_ ? cat(", ", size, " bytes") : "");
}

std::string Collective::description() const {
  std::string line =
      cat(text(), ": ",
          state_ == State::agreeing                              ? "has not been started everywhere"
          : state_ == State::agreed || state_ == State::rejected ? "follows an earlier collective"
                                                                 : "runs");
  for (const int peer : awaited()) line += cat("; waits for rank ", peer);
  return line;
}

/// Returns the fragment size that it has room for.
size_t Collective::reserve_scratch() {
  const Schedule& schedule = task_->schedule;
  const size_t wanted = schedule.slots() * schedule.slot_size();
  if (wanted == 0) return Schedule::kWhole;
  if (task_->gpu == nullptr) return 0;
  const auto size_of = [&](const auto& s) {
    return s && s->buffer.gpu == task_->gpu ? s->buffer.range.size : 0;
  };
  scratch_ = team_->scratch_.lock();
  std::optional<Error> error;
  if (size_of(scratch_) < wanted) {
    error = error_of([&] {
      auto larger = std::make_shared<Scratch>(session_, *task_->gpu, wanted);
      if (size_of(larger) > size_of(scratch_)) team_->scratch_ = scratch_ = larger;
    });
  }
  const size_t fragment_size = schedule.fragment_size_for(size_of(scratch_));
  if (fragment_size > 0) {
    task_->areas[static_cast<size_t>(Area::scratch)] = scratch_->buffer;
  } else {
    warn_once("scratch", cat("a collective passes through the host for want of GPU scratch: ",
                             error ? error->what() : "raise GPUWIRE_GPU_LIMIT."));
  }
  return fragment_size;
}

std::vector<int> Collective::awaited() const {
  if (state_ == State::agreeing) return agreement_->awaited();
  if (state_ == State::running_direct) return direct_->awaited(*arrivals_);
  return executor_ ? executor_->awaited() : std::vector<int>{};
}

void Collective::require_peers(Clock::time_point now) const {
  for (const int peer : awaited()) {
    const std::optional<Departure>& departure = worker().peer(peer).departure;
    if (departure && departure->is_final(now)) throw Error{departure->error};
  }
}

void Collective::fall_back() {
  if (TraceRange::enabled()) trace_.begin(text() + ": left to the MPI");
  if (!fallback_) {
    state_ = State::done;
    return;
  }
  const StagedCall::Cause cause = !team_->teams_.enabled() ? StagedCall::switched_off
                                  : call_.reduces() && !call_.reduce_op()
                                      ? StagedCall::reduction
                                      : StagedCall::no_agreement;
  stage_ = std::make_unique<Stage>(&session_, StagedCall{name_, cause});
  call_.move_to(*stage_);
  check_mpi(fallback_(call_, team_->shadow(), &request_),
            cat("the MPI's own ", call_.name()).c_str());
  outcome_.route = stage_->empty()
                       ? Route{GPUWIRE_PATH_HOST, TransportId::mpi, Reason::host_memory}
                       : Route{GPUWIRE_PATH_PINNED, TransportId::mpi, Reason::staged_collective};
  state_ = State::with_mpi;
}

void Collective::fail(const Error& error) {
  if (std::exchange(state_, State::failing) == State::failing) return;
  outcome_.error = error;

  for (int rank = 0; !arrivals_->error && rank < team_->size(); ++rank) {
    session_.worker.am().post(team_->peer(rank), kCollectiveFailedAm, id_, text_of(error));
  }
}

void Collective::succeed(const Route& route) {
  outcome_ = {std::nullopt, task_->result_size, route};
  session_.worker.counters.gpu_collectives.add(outcome_.size);
  ran_on_gpu_ = true;
  state_ = State::done;
}

void Collective::run() {
  if (state_ == State::agreed) {
    state_ = arrivals_->for_direct ? State::running_direct : State::running;
    if (TraceRange::enabled())
      trace_.begin(text() + (arrivals_->for_direct ? ": ipc over ipc" : ": in steps"));
  }
  if (state_ == State::running_direct) {
    const DirectCollective::Result result = direct_->advance(id_, *arrivals_);
    if (result == DirectCollective::Result::done)
      succeed({GPUWIRE_PATH_IPC, TransportId::ipc, Reason::same_node});
    if (result != DirectCollective::Result::refused) return;
    constexpr uint64_t kCallsWithout = 64;
    team_->no_direct_until_ = id_.number + kCallsWithout;
    state_ = State::running;
  }
  if (state_ != State::running) return;
  if (!executor_) executor_.emplace(session_, *team_, id_, *task_, *arrivals_);
  if (executor_->advance()) succeed(executor_->route());
}

bool Collective::wind_down() {
  bool busy = false;  // A GPU that has failed does no more.
  error_of(
      [&] { busy = (direct_ && !direct_->at_rest()) || (executor_ && !executor_->at_rest()); });
  return (!executor_ || executor_->wind_down(*outcome_.error)) && !busy;
}

void Collective::conclude_agreement(bool agreed) {
  state_ = agreed && arrivals_->any_gpu ? State::agreed : State::rejected;
  if (call_.reduces() || !task_) return;
  if (!agreed && task_->gpu != nullptr) team_->invite(id_.number);
  if (state_ == State::agreed && on_host_) team_->accept_invitation(id_.number);
}

void Collective::step(Clock::time_point now, Ahead& ahead) {
  if (state_ == State::failing) return;
  if (arrivals_->error) throw Error{*arrivals_->error};
  if (state_ == State::agreeing) {
    const Agreement::Result result = agreement_->advance();
    if (result != Agreement::Result::pending)
      conclude_agreement(result == Agreement::Result::agreed);
  }
  if (state_ == State::rejected && !(fallback_ && ahead.agreeing)) fall_back();
  if (!ahead.agreeing && !ahead.running) run();
  if (!session_.worker.departed().empty()) require_peers(now);
}

bool Collective::advance(Clock::time_point now, Ahead& ahead) noexcept {
  const bool held = task_ && task_->gpu != nullptr && worker().in_host_function();
  if (const auto error = held ? std::nullopt : error_of([&] { step(now, ahead); }))
    error_of([&] { fail(*error); });
  if (state_ == State::failing && wind_down()) state_ = State::done;
  if (state_ != State::done && state_ != State::with_mpi) {
    (state_ == State::agreeing || state_ == State::rejected ? ahead.agreeing : ahead.running) =
        true;
    return false;
  }
  executor_.reset();
  direct_.reset();
  scratch_.reset();
  team_->teams_.arrivals_.erase(id_);
  arrivals_ = nullptr;
  return true;
}

bool Collective::try_finish() {
  if (state_ == State::with_mpi) {
    bool over = true;
    outcome_.error = error_of([&] {
      over = test_request(request_);
      if (over) stage_->finish();
    });
    if (over) state_ = State::done;
  }

  if (state_ == State::done) trace_.end();
  return state_ == State::done;
}

}  // namespace gw
