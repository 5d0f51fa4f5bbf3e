#include "p2p/matcher.hpp"

#include "core/waiting.hpp"
#include "p2p/posted_recv.hpp"

namespace gw {

std::string unmatched_text(const Address& from, size_t size) {
  return message_text(false, from.rank, from.tag == MPI_ANY_TAG ? GPUWIRE_ANY_TAG : from.tag,
                      size) +
         ": no message has matched it";
}

Matcher::Matcher(Dispatcher& dispatcher, uint64_t magic)
    : peer_of{[](MPI_Comm, int rank) { return rank; }},
      dispatcher_{dispatcher},
      magic_{magic},
      probed_{magic} {
  worker().attach(*this);
  worker().am().listen(kFirstEnvelopeAm, [this](AmMessage&) { envelopes_announced_ = true; });
}

void Matcher::announce_envelopes(Peer& peer) {
  if (std::exchange(peer.expects_envelopes, true)) return;
  worker().am().post(peer.rank(), kFirstEnvelopeAm, 0);
  worker().am().submit();
}

Pooled<Send> Matcher::send(const Buffer& buffer, Peer& peer, const Address& to, SendMode mode) {
  Worker& worker = this->worker();
  worker.check_health();
  // A plain message must leave inside its call. That suits the first of a burst, whose copy needs
  // no kernel; the rest are quicker behind envelopes, where one kernel copies them all.
  const bool first = !std::exchange(worker.in_burst, true);
  const SendOptions options{mode == SendMode::synchronous, false, &to,
                            mode == SendMode::blocking || (first && !buffer.layout)};
  auto send =
      worker.make<Send>(dispatcher_.selector(), worker, buffer, peer, to.rank, to.tag, options);
  send->envelope().magic = magic_;
  if (!send->is_plain()) {
    worker.transports.mpi()->send(bytes_of(send->envelope()), peer.rank(), to,
                                  send->envelope_sent());
  }
  if (peer.departure && peer.departure->lost) send->fail(peer.departure->error);
  worker.start(*send);
  return send;
}

void Matcher::keep_order(const Send& send) {
  if (!send.is_plain()) return;
  poll_until(worker(), [&] {
    worker().check_health();
    worker().in_burst = true;
    return !send.holds_order();
  });
}

Pooled<Recv> Matcher::receive(const Buffer& buffer, const Envelope& envelope, int rank, int tag) {
  auto recv = worker().make<Recv>(dispatcher_, buffer, envelope, rank, tag);
  worker().start(*recv);
  return recv;
}

size_t Matcher::expected_copies() const { return most_on_gpu_ > 2 ? posted_on_gpu_ : 0; }

const Error* Matcher::departure_of(const Address& from, Clock::time_point now) const {
  const std::set<int>& departed = worker().departed();
  const auto gone = [&](int rank) { return worker().peer(rank).departure->is_final(now); };
  std::optional<int> rank;
  if (from.rank != MPI_ANY_SOURCE) {
    if (!departed.empty()) rank = peer_of(from.comm, from.rank);
  } else if (!departed.empty() &&
             std::count_if(departed.begin(), departed.end(), gone) == worker().map.size() - 1) {
    rank = *departed.begin();
  }
  return rank && departed.contains(*rank) && gone(*rank) ? &worker().peer(*rank).departure->error
                                                         : nullptr;
}

void Matcher::progress(Clock::time_point now) {
  if (posted_.size() == 0) return;
  posted_.poll();
  if (worker().departed().empty() || !departure_check_.due(now)) return;
  for (MpiOperation* owner : posted_.owners()) {
    auto& recv = static_cast<PostedRecv&>(*owner);
    if (const Error* why = departure_of(recv.from(), now)) recv.withdraw(*why);
  }
}

bool Matcher::cancel_receives(MPI_Comm comm, const Error& why) {
  bool any = false;
  for (MpiOperation* owner : posted_.owners()) {
    auto& recv = static_cast<PostedRecv&>(*owner);
    if (comm != MPI_COMM_NULL && recv.from().comm != comm) continue;
    recv.withdraw(why);
    any = true;
  }
  return any;
}

void Matcher::describe(std::vector<std::string>& lines) const {
  for (const MpiOperation* owner : posted_.owners())
    lines.push_back(static_cast<const PostedRecv&>(*owner).description());
}

}  // namespace gw
