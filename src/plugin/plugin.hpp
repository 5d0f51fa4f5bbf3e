#pragma once

#include "collective/stage.hpp"
#include "p2p/session.hpp"
#include "plugin/requests.hpp"
#include "plugin/teams.hpp"
#include "plugin/window_state.hpp"

namespace gw::plugin {

/// What the plugin holds from MPI_Init to MPI_Finalize. Its session spans MPI_COMM_WORLD, while
/// envelopes travel on the program's own communicators. Needs the lock, except where noted.
class Plugin final : private Worker::Client {
 public:
  /// Collective, without the lock. `thread_level` is what the program has been given.
  explicit Plugin(int thread_level);
  /// Collective, without the lock.
  void close();

  Session& session() { return session_; }
  Worker& worker() { return session_.worker; }
  Matcher& matcher() { return session_.matcher; }
  CommTeams& teams() { return teams_; }
  WindowStates& windows() { return windows_; }
  HostReceives& host_receives() { return host_receives_; }
  Requests& requests() { return requests_; }
  const Communicator& self() const { return self_; }
  int thread_level() const { return thread_level_; }
  int max_tag() const { return max_tag_; }

  /// As Worker::make, but takes the lock.
  template <class T, class... Arguments>
  Pooled<T> make(Arguments&&... arguments) {
    const WorkerLock lock{worker()};
    return worker().make<T>(std::forward<Arguments>(arguments)...);
  }

  /// The session's rank for a rank of `comm`. Empty if there is no such rank, or it is of another
  /// job.
  std::optional<int> peer_of(MPI_Comm comm, int rank);

  /// For a communicator that is about to be freed. Takes the lock.
  void forget(MPI_Comm comm);
  /// As MPI_Request_free, for a request that the plugin knows.
  void free_request(MPI_Request& handle);

  /// A message's handle does not tell whose error handler its receive must call. Needs the lock.
  void note_matched(MPI_Message message, MPI_Comm comm) { matched_[message] = comm; }
  /// Answers once. Takes the lock.
  MPI_Comm take_comm_of(MPI_Message message) {
    const WorkerLock lock{worker()};
    const auto entry = matched_.extract(message);
    return entry ? entry.mapped() : MPI_COMM_WORLD;
  }

 private:
  void progress(Clock::time_point) override { requests_.reap_orphans(); }
  bool busy() const override { return false; }
  size_t expected_copies() const override { return 0; }
  void describe(std::vector<std::string>&) const override {}

  int thread_level_;
  int max_tag_ = gw::max_tag();
  Session session_{MPI_COMM_WORLD};
  /// MPICH 4.0 crashes on a matched receive in a copy of MPI_COMM_SELF.
  Communicator self_ = Communicator::duplicate(MPI_COMM_WORLD);
  CommTeams teams_{session_};
  WindowStates windows_{session_};
  HostReceives host_receives_{session_.matcher};
  Requests requests_{session_.worker, host_receives_};
  std::unordered_map<MPI_Message, MPI_Comm> matched_;
  /// Freed, but a persistent receive may still want what probes have kept of theirs.
  std::vector<MPI_Comm> freed_comms_;
  int comm_key_ = MPI_KEYVAL_INVALID;
};

/// Null outside MPI_Init and MPI_Finalize.
inline Plugin* running = nullptr;

inline Plugin& plugin() {
  if (running == nullptr) refuse_without_init();
  return *running;
}

inline WindowState* state_of(MPI_Win window) {
  return running != nullptr ? running->windows().find(window) : nullptr;
}

/// Hands a request to the program.
inline int hand_out(RequestPtr request, const ErrorTarget& target, MPI_Request* handle) {
  const WorkerLock lock{request->worker()};
  *handle = plugin().requests().add(std::move(request), target);
  return MPI_SUCCESS;
}

/// For the blocking calls, without the lock.
inline int wait_for(Request& request, const char* call, const ErrorTarget& target,
                    MPI_Status* status) {
  poll_until(request.worker(), [&] { return request.test(); });
  copy_status(request.outcome(), status);
  return request.outcome().error ? raise(call, target, *request.outcome().error) : MPI_SUCCESS;
}

}  // namespace gw::plugin
