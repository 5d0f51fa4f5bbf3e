#pragma once

#include <list>
#include <thread>

#include "core/worker_session.hpp"
#include "p2p/selector.hpp"
#include "stream/proxy_cpus.hpp"

namespace gw {

/// Work that the proxy thread progresses.
class ProxyOp {
 public:
  /// True if it has work, and so wants the next call soon.
  virtual bool progress(Clock::time_point now) noexcept = 0;

 protected:
  ~ProxyOp() = default;
};

/// The proxy thread, which carries channels over the network and releases streams after a failure.
/// The program may be blocked inside CUDA, with the session's lock, until this thread acts; so it
/// has a worker and a lock of its own, and makes no CUDA call. It polls only the transports that
/// carry data, so on verbs and UCX it makes no MPI call either.
class Proxy {
 public:
  Proxy();

  /// Collective over `comm` the first time. Needs no lock; the session itself needs lock().
  WorkerSession& network(const Communicator& comm, const Settings& settings);
  /// True on all ranks or on none.
  bool has_network() const { return network_ != nullptr; }
  [[nodiscard]] std::unique_lock<std::mutex> lock();
  /// Collective. The first of the signals for a new ChannelSet, until the owner ends.
  std::shared_ptr<const SignalId> reserve_signals(SignalId count);

  // These need lock().
  /// After network().
  Selector& selector() { return *selector_; }
  /// Has the thread poll the MPI too, which must be thread-safe.
  void use_mpi() { uses_mpi_ = true; }
  /// For the program's thread, while peers connect: also moves the active messages.
  void poll_all();
  /// Throws if the thread's polls have failed.
  void check_health() const {
    if (broken_) throw Error{*broken_};
  }
  void add(ProxyOp& op) { ops_.push_back(&op); }
  void remove(ProxyOp& op) { ops_.remove(&op); }
  /// Forgets all work, so that the thread calls the MPI no more.
  void remove_all() {
    ops_.clear();
    uses_mpi_ = false;
  }
  /// Collective.
  void close();

 private:
  bool poll(Clock::time_point now);
  void poll_transports(Clock::time_point now);
  void run(const std::stop_token& stop);

  std::mutex mutex_;
  std::atomic<int> waiting_{0};
  std::atomic<bool> shares_cpu_{false};
  std::unique_ptr<WorkerSession> network_;
  std::optional<Selector> selector_;
  bool uses_mpi_ = false;
  std::optional<Error> broken_;
  std::vector<std::weak_ptr<const SignalId>> signals_;
  std::list<ProxyOp*> ops_;
  std::jthread thread_;
};

}  // namespace gw
