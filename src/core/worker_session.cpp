#include "core/worker_session.hpp"

namespace gw {

WorkerSession::WorkerSession(MPI_Comm comm, const std::optional<Settings>& settings)
    : bootstrap{comm, settings} {
  worker.transports.open_all(bootstrap, worker.runtime->domains, worker.gpus(), worker.counters);
  worker.watch_transports();
}

/// A link that is dead for us may be dead for the MPI too, so then time is limited.
template <class Done>
void WorkerSession::await(const Done& done) {
  const Clock::time_point deadline =
      Clock::now() + std::chrono::seconds{bootstrap.settings.link_timeout + 2};
  poll_until(worker, [&] {
    worker.check_health();
    for (const int rank : worker.departed()) {
      const Departure& departure = *worker.peer(rank).departure;
      if (departure.lost && Clock::now() > deadline) throw Error{departure.error};
    }
    return done();
  });
}

void WorkerSession::barrier() {
  MPI_Request everyone = MPI_REQUEST_NULL;
  {
    const WorkerLock lock{worker};
    GW_MPI(Ibarrier, comm().get(), &everyone);
  }
  await([&] { return test_request(everyone); });
}

void WorkerSession::finish_transfers(bool say_goodbye) {
  // No rank takes its queue pairs away while another still needs an acknowledgement.
  await([&] {
    const std::vector<Transfer*> all = worker.transfers();
    return std::all_of(all.begin(), all.end(), std::mem_fn(&Transfer::unmatched));
  });
  {
    const WorkerLock lock{worker};
    for (int peer = 0; say_goodbye && peer < comm().size(); ++peer)
      worker.am().post(peer, kGoodbyeAm, 0);
    worker.submit();
  }
  barrier();
  {
    const WorkerLock lock{worker};
    worker.transports.network().disconnect();
  }
  const Error unreceived{GPUWIRE_ERR_PEER, "the message was never received."};
  await([&] {
    worker.fail_unmatched_sends(nullptr, unreceived);
    return worker.sends() + worker.receives() == 0;
  });
}

void WorkerSession::close(bool say_goodbye, const std::function<void()>& on_all_closing) {
  const auto error = error_of([&] {
    if (on_all_closing) {
      barrier();
      const WorkerLock lock{worker};
      worker.receive_ams();
      on_all_closing();
    }
    finish_transfers(say_goodbye);
  });
  registration_.reset();
  if (bootstrap.settings.report) {
    for (const std::string& line : worker.counters.report()) print_line(line);
  }
  {
    const WorkerLock lock{worker};
    worker.transports.network().disconnect();
    if (error) throw Error{*error};
    worker.am().close();
    worker.drop_keys();
  }
  // Once this ends, no peer has our memory mapped for this session, and it may be freed.
  await([&] { return worker.transports.mpi()->try_close(); });
}

}  // namespace gw
