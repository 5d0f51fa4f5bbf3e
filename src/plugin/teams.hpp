#pragma once

#include "collective/team.hpp"

namespace gw::plugin {

/// The session's rank for each rank. Empty if the communicator can have no team.
std::vector<int> members_of(MPI_Comm comm);
/// An owner that may end without the lock, which the end of a team needs.
std::shared_ptr<Team> locking(std::shared_ptr<Team> team);

/// The team of each of the program's communicators, which is made together with it. A collective
/// never makes one: the program may have communicators under way that hold up the making of others.
/// Call these without the lock.
class CommTeams {
 public:
  /// Collective, before the session starts.
  explicit CommTeams(Session& session);
  CommTeams(const CommTeams&) = delete;
  CommTeams& operator=(const CommTeams&) = delete;
  ~CommTeams();

  Teams& all() { return all_; }
  /// Null for an intercommunicator, for one with ranks of another job, and for one that was made
  /// behind the plugin's back.
  Team* of(MPI_Comm comm) const;

  /// Collective over `parent`, all of whose ranks have just made `made`, or got MPI_COMM_NULL.
  void add_child(MPI_Comm parent, MPI_Comm made);
  /// Collective over `made`. Without `make_shadow`, it gets no shadow.
  void add(MPI_Comm made, const Teams::MakeShadow& make_shadow);
  /// For a communicator that is about to be freed.
  void remove(MPI_Comm comm);
  /// Runs `start`, which starts a duplicate of `parent`, and returns its code. The duplicate gets a
  /// team, but no shadow. This waits for nobody.
  int add_duplicate(MPI_Comm parent, const std::function<int()>& start);

 private:
  /// The value of a communicator's attribute.
  struct Entry {
    std::shared_ptr<Team> team;
    MPI_Comm comm;                 ///< Known if the team has a shadow.
    std::shared_ptr<Team> heir{};  ///< For the duplicate that is being started.
  };

  static int inherit(MPI_Comm, int key, void* state, void* attribute, void* copy, int* has_copy);
  static int forget(MPI_Comm comm, int key, void* attribute, void* state);
  static void forward_error(MPI_Comm* shadow, int* code, ...);
  Entry* entry_of(MPI_Comm comm) const;
  Entry* keep(std::shared_ptr<Team> team, MPI_Comm comm);
  void attach(std::shared_ptr<Team> team, MPI_Comm comm);

  Teams all_;
  std::unordered_map<const Team*, Entry> entries_;
  Entry* world_ = nullptr;
  int key_ = MPI_KEYVAL_INVALID;
  MPI_Errhandler forwarder_ = MPI_ERRHANDLER_NULL;
};

}  // namespace gw::plugin
