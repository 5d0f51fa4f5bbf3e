#include "plugin/plugin.hpp"

namespace gw::plugin {

Plugin::Plugin(int thread_level) : thread_level_{thread_level} {
  GW_MPI(Comm_create_keyval, MPI_COMM_NULL_COPY_FN, forget, &comm_key_, nullptr);
  engine_.start(*this);
}

void Plugin::close() {
  {
    const ProgressLock lock;
    while (!posted_.empty()) posted_.back()->withdraw();
    teams_.all().abandon_all();
  }
  engine_.close(false);
  GW_MPI(Comm_free_keyval, &comm_key_);
}

int Plugin::forget(MPI_Comm comm, int, void*, void*) {
  const ProgressLock lock;
  if (running != nullptr) running->peers_.erase(comm);
  return MPI_SUCCESS;
}

std::optional<int> Plugin::peer_of(MPI_Comm comm, int rank) {
  if (comm == MPI_COMM_WORLD) {
    return rank >= 0 && rank < engine_.comm().size() ? std::optional{rank} : std::nullopt;
  }
  if (!peers_.contains(comm)) pass_on(PMPI_Comm_set_attr(comm, comm_key_, nullptr));
  std::unordered_map<int, int>& known = peers_[comm];
  auto found = known.find(rank);
  if (found == known.end())
    found = known.emplace(rank, Group{comm}.rank_in(Group{MPI_COMM_WORLD}, rank)).first;
  return found->second != MPI_UNDEFINED ? std::optional{found->second} : std::nullopt;
}

void Plugin::add(Posted& receive) {
  receive.place_ = posted_.size();
  posted_.push_back(&receive);
}

void Plugin::remove(Posted& receive) {
  posted_.back()->place_ = receive.place_;
  posted_[receive.place_] = posted_.back();
  posted_.pop_back();
}

void Plugin::describe(std::vector<std::string>& lines) const {
  for (const Posted* p : posted_)
    lines.push_back(unmatched_text(p->source_, p->tag_ == MPI_ANY_TAG ? GPUWIRE_ANY_TAG : p->tag_,
                                   p->capacity_));
}

/// Goes on while receives have matched, and stops at the first that has not, so that a poll
/// costs the same however many are posted.
bool Plugin::poll(Clock::time_point) {
  bool matched = false;
  while (!posted_.empty()) {
    if (next_posted_ >= posted_.size()) next_posted_ = 0;
    const bool found = posted_[next_posted_++]->look();
    if (!found) break;
    matched = true;
  }
  requests_.reap_orphans();
  return matched;
}

}  // namespace gw::plugin
