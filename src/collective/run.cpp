#include "collective/run.hpp"

namespace gw {

Run::Run(Engine& engine, const Team& team, CallId id, const Job& job, Mail& mail)
    : engine_{engine},
      team_{team},
      id_{id},
      gpu_{job.gpu},
      mail_{mail},
      itinerary_{job.schedule, job.areas, mail.piece, job.arithmetic},
      awaited_{engine.services().memory},
      sends_{engine.services().memory},
      receives_{engine.services().memory} {}

void Run::send(int peer, const Buffer& buffer) {
  const Services& services = engine_.services();
  const int to = team_.peer(peer);
  // The receiver is known to come, and within a node its grant is quicker than any payload.
  const Send& send =
      sends_.emplace_back(services, buffer, to, kNoTag, services.transports.link_to(to).same_node);
  services.control.post(to, Topic::collective_offer, id_, bytes_of(send.offer({})));
}

void Run::receive(int peer, const Buffer& buffer) {
  awaited_.emplace_back(team_.peer(peer), buffer);
}

void Run::reduce(const kernel::Reduce& reduce) { reduced_ = gpu_->reduce(reduce); }

void Run::accept_offers() {
  auto& offers = mail_.offers;
  if (offers.empty()) return;
  std::erase_if(awaited_, [&](const auto& awaited) {
    const auto offer = std::find_if(offers.begin(), offers.end(),
                                    [&](const Offer& o) { return o.sender == awaited.first; });
    if (offer == offers.end()) return false;
    receives_.emplace_back(engine_.services(), awaited.second, *offer, kNoTag);
    offers.erase(offer);
    return true;
  });
}

template <class Transfers>
bool Run::reap(Transfers& transfers) {
  transfers.remove_if([&](const Transfer& transfer) {
    if (!transfer.done()) return false;
    if (transfer.outcome().error) throw Error{*transfer.outcome().error};
    if (team_.size() == 1 || transfer.name().peer != engine_.comm().rank())
      route_ = transfer.outcome().route;
    return true;
  });
  return transfers.empty();
}

bool Run::advance() {
  for (;;) {
    accept_offers();
    const bool sent = reap(sends_);
    if (!reap(receives_) || !sent || !awaited_.empty() || !reduced_.passed()) return false;
    if (!itinerary_.next_step(*this)) return true;
  }
}

bool Run::wind_down(const Error& why) {
  for (Send& send : sends_) {
    if (!send.done()) engine_.services().switchboard.abandon(send, why);
  }
  const auto done = [](const Transfer& transfer) { return transfer.done(); };
  return std::all_of(sends_.begin(), sends_.end(), done) &&
         std::all_of(receives_.begin(), receives_.end(), done);
}

std::vector<int> Run::awaited() const {
  std::vector<int> peers(awaited_.size());
  std::transform(awaited_.begin(), awaited_.end(), peers.begin(),
                 [](const auto& a) { return a.first; });
  return peers;
}

}  // namespace gw
