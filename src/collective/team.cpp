#include "collective/team.hpp"

#include "collective/collective.hpp"

namespace gw {
namespace {

/// MPICH has about 2,000 communicators in all, and the program must not run out because of us.
constexpr size_t kMostShadows = 64;

/// Spreads every bit over all, as SplitMix64 does.
uint64_t scrambled(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

}  // namespace

std::byte* RemoteBuffer::map(Peer& owner, Gpu& user) const {
  const Peer::Key* found = owner.key(static_cast<uint32_t>(key));
  if (found == nullptr || found->transport != TransportId::ipc) throw_malformed("a proposal");
  return owner.endpoint(TransportId::ipc).map(found->at(address, size), &user);
}

int create_shadow(MPI_Comm parent, MPI_Comm comm, MPI_Comm* shadow) {
  return comm != MPI_COMM_NULL ? PMPI_Comm_create(parent, Group{comm}.get(), shadow)
                               : PMPI_Comm_create(parent, MPI_GROUP_EMPTY, shadow);
}

Team::Team(Teams& teams, uint64_t id, std::vector<int> peers, std::unique_ptr<Communicator> shadow)
    : teams_{teams},
      peers_{std::move(peers)},
      rank_{static_cast<int>(std::find(peers_.begin(), peers_.end(), teams.session_.worker.rank()) -
                             peers_.begin())},
      id_{id},
      shadow_{std::move(shadow)} {
  teams.teams_.emplace(id_, this);
  teams.shadows_ += shadow_ ? 1 : 0;
}

Team::~Team() {
  teams_.teams_.erase(id_);
  teams_.shadows_ -= shadow_ ? 1 : 0;
  std::erase(teams_.busy_, this);
  std::erase_if(teams_.arrivals_, [&](const auto& arrivals) { return arrivals.first.team == id_; });
}

const Tree& Team::tree() {
  if (tree_) return *tree_;
  std::vector<int> nodes(peers_.size());
  std::transform(peers_.begin(), peers_.end(), nodes.begin(),
                 [&](int p) { return teams_.session_.worker.map.nodes[p]; });
  return tree_.emplace(nodes, rank_);
}

void Team::decline(bool blocks) {
  const CallId call{id_, ++started_};
  if (size() == 1) return;
  teams_.arrivals_.erase(call);
  Worker& worker = teams_.session_.worker;
  worker.am().post(peer((rank_ + 1) % size()), kProposalAm, Proposal{call, 0, 0, 0, 0, 0});
  worker.am().submit();
  // Nothing else may read what the previous rank keeps telling this one.
  // A non-blocking call leaves that to its wait as long as it can: Open MPI may hang if it makes
  // progress between two calls of MPI_Comm_idup on one rank, but not on another.
  if (!blocks) worker.mark_busy();
  if (++teams_.declines_ < (blocks ? 16 : 4096)) return;
  teams_.declines_ = 0;
  worker.receive_ams();  // A poll asks the MPI too seldom to keep up.
  worker.poll(Clock::now());
}

bool Team::accept_invitation(uint64_t number) {
  // Meanwhile the calls that are on the host everywhere pay for an agreement.
  constexpr uint64_t kCalls = 256;
  if (number + kCalls <= invited_until_) return false;
  invited_until_ = number + kCalls;
  return true;
}

void Team::invite(uint64_t number) {
  if (accept_invitation(number) && size() > 1)
    teams_.session_.worker.am().post(peer((rank_ + size() - 1) % size()), kInvitationAm,
                                     CallId{id_, number});
}

std::shared_ptr<Team> Team::duplicate() {
  return std::make_shared<Team>(teams_, scrambled(scrambled(id_) + ++duplicates_), peers_, nullptr);
}

Teams::Teams(Session& session) : session_{session}, arrivals_{&session.worker.pool} {
  int wanted = session.worker.settings.gpu_collectives && cuda_is_usable() ? 1 : 0;
  GW_MPI(Allreduce, MPI_IN_PLACE, &wanted, 1, MPI_INT, MPI_MAX, session.comm().get());
  enabled_ = wanted != 0;

  ActiveMessages& am = session.worker.am();
  am.listen(kProposalAm, [this](AmMessage& message) {
    const auto proposal = take<Proposal>(message.bytes);
    if (EarlyArrivals* arrivals = arrivals_for(proposal.call)) {
      arrivals->merge(proposal);
      arrivals->heard |= uint64_t{1} << proposal.slot % 64;
      if (!message.bytes.empty())
        arrivals->buffers.emplace(message.peer, take<RemoteBuffers>(message.bytes));
    }
  });
  am.listen(kReportAm, [this](AmMessage& message) {
    const auto report = take<Report>(message.bytes);
    EarlyArrivals* arrivals = arrivals_for(report.call);
    if (arrivals == nullptr) return;
    if (report.kind == Report::mapped) {
      ++arrivals->mapped;
      return;
    }
    arrivals->any_refused |= report.kind != Report::done;
    arrivals->last_reports.push_back(
        {message.peer, session_.worker.transports.node.event_of(message.peer, report.end)});
  });
  am.listen(kEnvelopeAm, [this](AmMessage& message) {
    if (EarlyArrivals* arrivals = arrivals_for(take<CallId>(message.bytes)))
      arrivals->envelopes.push_back(take<Envelope>(message.bytes));
  });
  am.listen(kCollectiveFailedAm, [this](AmMessage& message) {
    if (EarlyArrivals* arrivals = arrivals_for(take<CallId>(message.bytes)))
      arrivals->error =
          Error{GPUWIRE_ERR_PEER, "it failed on rank ", message.peer, ": ", text_in(message.bytes)};
  });
  am.listen(kInvitationAm, [this](AmMessage& message) {
    const auto call = take<CallId>(message.bytes);
    if (const auto team = teams_.find(call.team); team != teams_.end())
      team->second->invite(call.number);
  });
  session.worker.attach(*this);
}

std::shared_ptr<Team> Teams::form(MPI_Comm comm, std::vector<int> peers,
                                  const MakeShadow& make_shadow) {
  std::array<int64_t, 2> agreed{};  // The highest rank's name for the team; no room for a shadow.
  {
    const WorkerLock lock{session_.worker};
    ++forming_;
    agreed = {int64_t{session_.worker.rank()} << 32 | ++teams_made_,
              shadows_ >= kMostShadows ? 1 : 0};
  }
  pass_on(PMPI_Allreduce(MPI_IN_PLACE, agreed.data(), 2, MPI_INT64_T, MPI_MAX, comm));
  std::unique_ptr<Communicator> shadow;
  if (agreed[1] == 0 && make_shadow) {
    // If the MPI has run out of communicators, the team does without.
    MPI_Comm made = MPI_COMM_NULL;
    if (make_shadow(&made) == MPI_SUCCESS && made != MPI_COMM_NULL)
      shadow = Communicator::adopt(made);
  }

  const WorkerLock lock{session_.worker};
  std::shared_ptr<Team> team;
  if (!peers.empty())
    team = std::make_shared<Team>(*this, agreed[0], std::move(peers), std::move(shadow));
  if (--forming_ == 0)
    std::erase_if(arrivals_, [&](const auto& m) { return !teams_.contains(m.first.team); });
  return team;
}

EarlyArrivals* Teams::arrivals_for(CallId call) {
  if (const auto found = arrivals_.find(call); found != arrivals_.end()) return &found->second;
  const auto team = teams_.find(call.team);
  const bool to_come = team != teams_.end() ? call.number > team->second->started_ : forming_ > 0;
  return to_come ? &arrivals_.try_emplace(call, &session_.worker.pool).first->second : nullptr;
}

size_t Teams::expected_copies() const {
  size_t count = 0;
  for (const Team* team : busy_)
    count += team->queue_.empty() ? 0 : team->queue_.front()->expected_copies();
  return count;
}

void Teams::progress(Clock::time_point now) {
  if (busy_.empty()) return;
  // The worker reads the rings after its clients, which would cost each step a further poll.
  session_.worker.transports.node.receive_ams();
  std::erase_if(busy_, [&](Team* team) {
    Collective::Ahead ahead;
    std::erase_if(team->queue_, [&](Collective* next) { return next->advance(now, ahead); });
    return team->queue_.empty();
  });
}

void Teams::describe(std::vector<std::string>& lines) const {
  for (const Team* team : busy_) {
    for (const Collective* collective : team->queue_) lines.push_back(collective->description());
  }
}

void Teams::abandon_all() {
  for (Team* team : busy_) {
    for (Collective* collective : team->queue_)
      collective->fail(Error{GPUWIRE_ERR_ARGUMENT, "the context was closed before it finished."});
  }
}

}  // namespace gw
