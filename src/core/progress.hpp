// Keeps the workers of a process moving while the program waits, in our calls or in the MPI's.
#pragma once

#include "core/worker.hpp"

namespace gw {

/// Has a worker polled by every wait of the process, and while the program sits in an MPI call of
/// its own: from Open MPI's progress callback, or else from a thread.
class ProgressRegistration {
 public:
  /// Call this and the destructor without a lock.
  explicit ProgressRegistration(Worker& worker);
  ProgressRegistration(const ProgressRegistration&) = delete;
  ProgressRegistration& operator=(const ProgressRegistration&) = delete;
  ~ProgressRegistration();

 private:
  Worker& worker_;
};

/// For MPI_Finalize. From now on, only waits poll what the thread would. Call it without a lock.
void stop_progress_thread();

/// True at MPI_THREAD_MULTIPLE. Only Open MPI is known to stay so during MPI_Finalize.
bool mpi_is_thread_safe();

/// A new mutex if the MPI lets threads call it at once. Otherwise the one that all workers share.
std::shared_ptr<WorkerMutex> mutex_for_worker();

/// True if the MPI calls us back from its own progress loop, so that no thread is needed.
bool mpi_has_progress_hook();

/// True if a thread polls the registered workers instead.
bool uses_progress_thread();

/// Polls each registered worker that is free, apart from `skipped`. Does nothing under a lock.
void poll_workers(const Worker* skipped = nullptr);

/// Calls `visit` on each registered worker, under its lock. Does nothing under a lock.
void for_each_worker(const std::function<void(Worker&)>& visit);

}  // namespace gw
