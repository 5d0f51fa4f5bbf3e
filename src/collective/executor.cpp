#include "collective/executor.hpp"

namespace gw {

Executor::Executor(Session& session, const Team& team, CallId id, const Task& task,
                   EarlyArrivals& arrivals)
    : session_{session},
      team_{team},
      id_{id},
      gpu_{task.gpu},
      arrivals_{arrivals},
      cursor_{task.schedule, task.areas, arrivals.fragment_size, task.reduce_op, task.padded},
      awaited_{&session.worker.pool},
      sends_{&session.worker.pool},
      receives_{&session.worker.pool},
      reduced_{&session.worker.pool} {}

void Executor::send(int peer, const Buffer& buffer) {
  Worker& worker = session_.worker;
  Peer& to = worker.peer(team_.peer(peer));
  // The receiver is known to come, and within a node its one copy is quicker than any payload.
  Send& send =
      sends_.emplace_back(session_.selector(), worker, buffer, to, to.rank(), kNoTag,
                          SendOptions{.synchronous = to.link().same_node, .revocable = true});
  worker.am().post(to.rank(), kEnvelopeAm, id_, bytes_of(send.envelope()));
  worker.start(send);
}

void Executor::receive(int peer, const Buffer& buffer) {
  awaited_.emplace_back(team_.peer(peer), buffer);
}

void Executor::reduce(const kernel::Reduce& reduce) { reduced_.push_back(gpu_->reduce(reduce)); }

void Executor::accept_envelopes() {
  auto& envelopes = arrivals_.envelopes;
  if (envelopes.empty()) return;
  std::erase_if(awaited_, [&](const auto& awaited) {
    const auto envelope = std::find_if(envelopes.begin(), envelopes.end(), [&](const Envelope& e) {
      return e.sender == awaited.first;
    });
    if (envelope == envelopes.end()) return false;
    session_.worker.start(receives_.emplace_back(session_.dispatcher, awaited.second, *envelope,
                                                 awaited.first, kNoTag));
    envelopes.erase(envelope);
    return true;
  });
}

template <class Transfers>
bool Executor::reap(Transfers& transfers) {
  transfers.remove_if([&](const Transfer& transfer) {
    if (!transfer.done()) return false;
    if (transfer.outcome().error) throw Error{*transfer.outcome().error};
    if (team_.size() == 1 || !transfer.peer()->link().self) route_ = transfer.outcome().route;
    return true;
  });
  return transfers.empty();
}

bool Executor::advance() {
  for (;;) {
    accept_envelopes();
    const bool sent = reap(sends_);
    if (!reap(receives_) || !sent || !awaited_.empty() || !at_rest()) return false;
    reduced_.clear();
    if (!cursor_.next_step(*this)) return true;
  }
}

bool Executor::wind_down(const Error& why) {
  for (Send& send : sends_) {
    if (!send.done() && send.unmatched()) send.fail(why);
  }
  const auto done = [](const Transfer& transfer) { return transfer.done(); };
  return std::all_of(sends_.begin(), sends_.end(), done) &&
         std::all_of(receives_.begin(), receives_.end(), done);
}

std::vector<int> Executor::awaited() const {
  std::vector<int> peers(awaited_.size());
  std::transform(awaited_.begin(), awaited_.end(), peers.begin(),
                 [](const auto& a) { return a.first; });
  return peers;
}

}  // namespace gw
