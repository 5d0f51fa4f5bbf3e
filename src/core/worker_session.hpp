#pragma once

#include "bootstrap/bootstrap.hpp"
#include "core/waiting.hpp"

namespace gw {

/// A worker on the ranks of a communicator, with its transports, from the moment that they meet
/// until they part.
class WorkerSession {
 public:
  /// Collective. Throws on all ranks if it fails on one.
  /// Without `settings`, it reads the environment.
  explicit WorkerSession(MPI_Comm comm, const std::optional<Settings>& settings = {});

  /// Collective, without the lock. Finishes the matched transfers, then lets go of the peers.
  /// With `say_goodbye`, peers that still wait for this rank get an error.
  /// `on_all_closing` runs first, under the lock, once every rank has called this.
  void close(bool say_goodbye, const std::function<void()>& on_all_closing = {});

  const Communicator& comm() const { return bootstrap.comm; }

  const Bootstrap bootstrap;
  Worker worker{bootstrap.settings, bootstrap.map, mutex_for_worker()};

 protected:
  std::optional<ProgressRegistration> registration_;

 private:
  template <class Done>
  void await(const Done& done);
  void barrier();
  void finish_transfers(bool say_goodbye);
};

}  // namespace gw
