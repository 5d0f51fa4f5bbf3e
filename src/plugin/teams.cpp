#include "plugin/teams.hpp"

#include "plugin/plugin.hpp"

namespace gw::plugin {

std::vector<int> members_of(MPI_Comm comm) {
  int inter = 1;
  if (comm != MPI_COMM_NULL) GW_MPI(Comm_test_inter, comm, &inter);
  if (inter != 0) return {};
  std::vector<int> peers = Group{comm}.ranks_in(Group{MPI_COMM_WORLD});
  if (std::count(peers.begin(), peers.end(), MPI_UNDEFINED) > 0) return {};
  return peers;
}

std::shared_ptr<Team> locking(std::shared_ptr<Team> team) {
  Team* same = team.get();
  return {same, [owner = std::move(team)](Team*) mutable {
            std::optional<WorkerLock> lock;
            if (running != nullptr) lock.emplace(running->worker());
            owner.reset();
          }};
}

CommTeams::CommTeams(Session& session) : all_{session} {
  GW_MPI(Comm_create_keyval, inherit, forget, &key_, nullptr);
  GW_MPI(Comm_create_errhandler, forward_error, &forwarder_);
  for (MPI_Comm comm : {MPI_Comm{MPI_COMM_WORLD}, MPI_Comm{MPI_COMM_SELF}})
    add(comm, [&](MPI_Comm* shadow) { return create_shadow(comm, comm, shadow); });
  world_ = entry_of(MPI_COMM_WORLD);
}

CommTeams::~CommTeams() {
  warn_if_mpi_failed(PMPI_Comm_free_keyval(&key_), "MPI_Comm_free_keyval");
  warn_if_mpi_failed(PMPI_Errhandler_free(&forwarder_), "MPI_Errhandler_free");
}

/// A duplicate may not be touched until it is complete, so only this can give it its attribute.
int CommTeams::inherit(MPI_Comm, int, void*, void* attribute, void* copy, int* has_copy) {
  *has_copy = 0;
  if (running == nullptr) return MPI_SUCCESS;
  std::shared_ptr<Team>& heir = static_cast<Entry*>(attribute)->heir;
  if (!heir) return MPI_SUCCESS;
  const auto error = error_of(
      [&] { *static_cast<void**>(copy) = running->teams().keep(std::move(heir), MPI_COMM_NULL); });
  *has_copy = error ? 0 : 1;
  return error ? MPI_ERR_NO_MEM : MPI_SUCCESS;
}

int CommTeams::forget(MPI_Comm, int, void* attribute, void*) {
  if (running == nullptr) return MPI_SUCCESS;
  const WorkerLock lock{running->worker()};
  running->teams().entries_.extract(static_cast<Entry*>(attribute)->team.get());
  return MPI_SUCCESS;
}

/// An error on a shadow belongs to the program's communicator.
void CommTeams::forward_error(MPI_Comm* shadow, int* code, ...) {
  MPI_Comm own = MPI_COMM_WORLD;
  if (running != nullptr) {
    const WorkerLock lock{running->worker()};
    for (const auto& [team, entry] : running->teams().entries_) {
      if (team->shadow() == *shadow) own = entry.comm;
    }
  }
  const int result = PMPI_Comm_call_errhandler(own, *code);
  if (result != *code) warn_if_mpi_failed(result, "the error handler");
}

CommTeams::Entry* CommTeams::entry_of(MPI_Comm comm) const {
  if (comm == MPI_COMM_WORLD && world_ != nullptr) return world_;
  if (!all_.enabled() || comm == MPI_COMM_NULL) return nullptr;
  Entry* entry = nullptr;
  int found = 0;
  pass_on(PMPI_Comm_get_attr(comm, key_, &entry, &found));
  return found != 0 ? entry : nullptr;
}

Team* CommTeams::of(MPI_Comm comm) const {
  const Entry* entry = entry_of(comm);
  return entry != nullptr ? entry->team.get() : nullptr;
}

CommTeams::Entry* CommTeams::keep(std::shared_ptr<Team> team, MPI_Comm comm) {
  const WorkerLock lock{all_.session().worker};
  const Team* key = team.get();
  return &entries_.emplace(key, Entry{std::move(team), comm}).first->second;
}

void CommTeams::attach(std::shared_ptr<Team> team, MPI_Comm comm) {
  if (!team) return;
  if (team->shadow() != MPI_COMM_NULL) GW_MPI(Comm_set_errhandler, team->shadow(), forwarder_);
  GW_MPI(Comm_set_attr, comm, key_, keep(std::move(team), comm));
}

void CommTeams::add(MPI_Comm made, const Teams::MakeShadow& make_shadow) {
  if (!all_.enabled()) return;
  std::vector<int> peers = members_of(made);
  if (!peers.empty()) attach(all_.form(made, std::move(peers), make_shadow), made);
}

void CommTeams::add_child(MPI_Comm parent, MPI_Comm made) {
  if (of(parent) == nullptr) return add(made, {});
  const auto make_shadow = [&](MPI_Comm* shadow) { return create_shadow(parent, made, shadow); };
  attach(all_.form(parent, members_of(made), make_shadow), made);
}

void CommTeams::remove(MPI_Comm comm) {
  if (entry_of(comm) != nullptr) GW_MPI(Comm_delete_attr, comm, key_);
}

int CommTeams::add_duplicate(MPI_Comm parent, const std::function<int()>& start) {
  Entry* entry = entry_of(parent);
  if (entry == nullptr) return start();
  {
    const WorkerLock lock{all_.session().worker};
    entry->heir = entry->team->duplicate();
  }
  const int code = start();
  const WorkerLock lock{all_.session().worker};
  entry->heir.reset();
  return code;
}

}  // namespace gw::plugin
