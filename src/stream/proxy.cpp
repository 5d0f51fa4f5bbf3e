#include "stream/proxy.hpp"

#include <sys/prctl.h>

namespace gw {

Proxy::Proxy() : thread_{[this](const std::stop_token& stop) { run(stop); }} {}

std::unique_lock<std::mutex> Proxy::lock() {
  ++waiting_;
  std::unique_lock held{mutex_};
  --waiting_;
  return held;
}

WorkerSession& Proxy::network(const Communicator& comm, const Settings& settings) {
  if (network_) return *network_;
  shares_cpu_ = place_proxy(thread_.native_handle(), comm, settings);
  auto session = std::make_unique<WorkerSession>(comm.get(), settings);
  session->worker.uses_cuda = session->worker.may_release = false;
  const auto held = lock();
  selector_.emplace(session->worker);
  return *(network_ = std::move(session));
}

void Proxy::close() {
  thread_ = {};
  if (network_) network_->close(false);
}

std::shared_ptr<const SignalId> Proxy::reserve_signals(SignalId count) {
  auto free =
      std::find_if(signals_.begin(), signals_.end(), [](const auto& s) { return s.expired(); });
  if (free == signals_.end()) free = signals_.emplace(free);
  auto first =
      std::make_shared<const SignalId>(static_cast<SignalId>(free - signals_.begin()) * count);
  *free = first;
  return first;
}

void Proxy::poll_all() {
  if (!network_) return;
  const WorkerLock lock{network_->worker};
  network_->worker.poll(Clock::now());
  network_->worker.check_health();
}

void Proxy::poll_transports(Clock::time_point now) {
  Transports& transports = network_->worker.transports;
  if (uses_mpi_) transports.mpi()->progress(now);
  if (transports.network_id() == TransportId::mpi) return;
  transports.network().submit();
  transports.network().progress(now);
}

bool Proxy::poll(Clock::time_point now) {
  const std::lock_guard held{mutex_};
  // Under a worker's lock, our MPI calls do not poll the other workers, which may call CUDA.
  std::optional<WorkerLock> lock;
  if (uses_mpi_) lock.emplace(network_->worker);
  if (network_) network_->worker.am().defer(true);
  bool has_work = false;
  for (ProxyOp* op : ops_) has_work = op->progress(now) || has_work;
  if (!network_) return has_work;
  if (!broken_) broken_ = error_of([&] { poll_transports(now); });
  network_->worker.am().defer(false);
  return has_work;
}

void Proxy::run(const std::stop_token& stop) {
  // Without these it would only be harder to find, and oversleep by 50 us.
  std::ignore = pthread_setname_np(pthread_self(), "gpuwire-proxy");
  std::ignore = prctl(PR_SET_TIMERSLACK, 1000UL);

  ProxyBackoff backoff;
  while (!stop.stop_requested()) {
    if (shares_cpu_) backoff.share_cpu();
    const bool has_work = waiting_ == 0 && poll(Clock::now());
    const Clock::time_point now = Clock::now();
    if (has_work) backoff.on_work(now);
    if (const Clock::duration sleep = backoff.sleep_at(now); sleep.count() == 0) {
      std::this_thread::yield();
      backoff.on_yield(now, Clock::now());
    } else {
      std::this_thread::sleep_for(sleep);
    }
  }
}

}  // namespace gw
