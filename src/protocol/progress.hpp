// One lock and one progress loop for all the engines of a process.
#pragma once

#include <mutex>

#include "base/units.hpp"

namespace gw {

/// Held for every use of an engine. It also keeps our MPI calls serial.
/// A thread may take it again: MPI runs the program's callbacks from inside our calls.
class ProgressLock {
 public:
  ProgressLock();
  /// Fails if any thread has the lock, this one included.
  explicit ProgressLock(std::try_to_lock_t);
  ProgressLock(const ProgressLock&) = delete;
  ProgressLock& operator=(const ProgressLock&) = delete;
  ~ProgressLock();

  /// For a lock that was only tried.
  explicit operator bool() const { return held_; }

 private:
  bool held_;
};

class Pollable {
 public:
  virtual ~Pollable() = default;
  virtual void poll(Clock::time_point now) noexcept = 0;
  /// True if a peer may be waiting for this rank to poll.
  virtual bool busy() const = 0;
};

/// Puts an engine in the progress loop. The loop also runs while the program sits in an MPI call
/// of its own: from Open MPI's progress callback, or else from a thread.
class Enrolment {
 public:
  /// Call this and the destructor without the lock.
  explicit Enrolment(Pollable& engine);
  Enrolment(const Enrolment&) = delete;
  Enrolment& operator=(const Enrolment&) = delete;
  ~Enrolment();

 private:
  Pollable& engine_;
};

/// Polls every engine once. Needs the lock.
void poll_all();
/// True if the MPI calls us back from its own progress loop, so that no thread is needed.
bool mpi_has_progress_hook();
/// Waits give the core away at once, and soon sleep, because the node has no core to spare.
void yield_eagerly();
/// MPI calls on this thread will not run the progress loop.
void keep_out_of_progress_loop();
/// Between two polls of a wait.
void relax(unsigned polls);

/// Polls until `done`, which runs under the lock, returns true. Call it without the lock.
template <class Done>
void poll_until(const Done& done) {
  for (unsigned polls = 0;; relax(++polls)) {
    const ProgressLock lock;
    if (done()) return;
    poll_all();
    if (done()) return;
  }
}

/// Polls at most once.
template <class Done>
bool poll_once(const Done& done) {
  const ProgressLock lock;
  if (done()) return true;
  poll_all();
  return false;
}

}  // namespace gw
