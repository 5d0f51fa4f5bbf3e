#include "plugin/teams.hpp"

#include "plugin/plugin.hpp"
#include "plugin/wrap.hpp"

namespace gw::plugin {

CommTeams::CommTeams(Engine& engine) : all_{engine} {
  GW_MPI(Comm_create_keyval, MPI_COMM_NULL_COPY_FN, forget, &key_, nullptr);
  GW_MPI(Comm_create_errhandler, forward_error, &forwarder_);
  of(MPI_COMM_WORLD, true);
}

CommTeams::~CommTeams() {
  warn_if_mpi_failed(PMPI_Comm_free_keyval(&key_), "MPI_Comm_free_keyval");
  warn_if_mpi_failed(PMPI_Errhandler_free(&forwarder_), "MPI_Errhandler_free");
}

int CommTeams::forget(MPI_Comm comm, int, void*, void*) {
  const ProgressLock lock;
  if (running != nullptr) running->teams().teams_.extract(comm);
  return MPI_SUCCESS;
}

/// An error on a twin belongs to the program's communicator.
void CommTeams::forward_error(MPI_Comm* twin, int* code, ...) {
  MPI_Comm own = MPI_COMM_WORLD;
  if (const ProgressLock lock; running != nullptr) {
    for (const auto& [comm, team] : running->teams().teams_) {
      if (team && team->twin() == *twin) own = comm;
    }
  }
  const int result = PMPI_Comm_call_errhandler(own, *code);
  if (result != *code) warn_if_mpi_failed(result, "the error handler");
}

std::shared_ptr<Team> CommTeams::form(MPI_Comm comm) {
  int inter = 0;
  pass_on(PMPI_Comm_test_inter(comm, &inter));
  if (inter != 0) return nullptr;
  std::vector<int> peers = Group{comm}.ranks_in(Group{MPI_COMM_WORLD});
  if (std::count(peers.begin(), peers.end(), MPI_UNDEFINED) > 0) return nullptr;
  auto team = std::make_shared<Team>(all_, comm, std::move(peers));
  if (team->twin() != MPI_COMM_NULL) GW_MPI(Comm_set_errhandler, team->twin(), forwarder_);
  return team;
}

std::shared_ptr<Team> CommTeams::of(MPI_Comm comm, bool may_block) {
  if (!all_.enabled() || comm == MPI_COMM_NULL) return nullptr;
  {
    const ProgressLock lock;
    if (const auto found = teams_.find(comm); found != teams_.end()) return found->second;
  }
  if (!may_block) return nullptr;
  std::shared_ptr<Team> team = form(comm);
  GW_MPI(Comm_set_attr, comm, key_, nullptr);
  const ProgressLock lock;
  return teams_[comm] = std::move(team);
}

namespace {

/// A new communicator gets its team at once, since its first collective may be a non-blocking one.
int construct(auto call, auto... parameters) {
  const int code = call(parameters...);
  if (code != MPI_SUCCESS || running == nullptr) return code;
  MPI_Comm made = *std::get<sizeof...(parameters) - 1>(std::tuple{parameters...});
  return guarded(call.name, Blame::comm(made), [&] {
    running->teams().of(made, true);
    return MPI_SUCCESS;
  });
}

}  // namespace
}  // namespace gw::plugin

using namespace gw::plugin;

GW_WRAP(Comm_dup, 2, construct)
GW_WRAP(Comm_dup_with_info, 3, construct)
GW_WRAP(Comm_create, 3, construct)
GW_WRAP(Comm_create_group, 4, construct)
GW_WRAP(Comm_split, 4, construct)
GW_WRAP(Comm_split_type, 5, construct)
GW_WRAP(Cart_create, 6, construct)
GW_WRAP(Cart_sub, 3, construct)
GW_WRAP(Graph_create, 6, construct)
GW_WRAP(Dist_graph_create, 9, construct)
GW_WRAP(Dist_graph_create_adjacent, 10, construct)
GW_WRAP(Intercomm_merge, 3, construct)
