#include "rma/access.hpp"

namespace gw {

Access::Access(Session& session, uint64_t id, Params params)
    : session_{session},
      params_{std::move(params)},
      header_{id,
              params_.region.window,
              params_.target.range.begin(),
              params_.target.range.size,
              params_.kind,
              params_.result.range.size > 0 ? 1U : 0U,
              MPI_Op_c2f(params_.op),
              MPI_Type_c2f(params_.element)},
      transfers_{session, params_.peer} {
  if (!try_endpoint()) ask_target();
}

bool Access::try_endpoint() {
  Peer& peer = session_.worker.peer(params_.peer);
  const Peer::Key* key = peer.key(params_.region.key);
  if (header_.is_atomic() || params_.region.has_key == 0 || header_.size > kMaxFragment ||
      (key == nullptr && !peer.link().self) || Selector::side_of(own(), peer).refused != 0)
    return false;
  const Remote remote{key != nullptr ? key->key.get() : nullptr, header_.address};
  transport_ = key != nullptr ? key->transport : TransportId::ipc;
  bool started = false;
  const auto error = error_of([&] {
    started = transport_ == TransportId::ipc ? start_on_ipc(remote) : start_on_network(remote);
  });
  if (error && Selector::refuse(*transport_, Staging::none, peer, own().gpu, *error) == 0)
    throw Error{*error};
  if (!started) transport_.reset();
  return started;
}

bool Access::start_on_ipc(const Remote& remote) {
  const bool puts = params_.kind == AccessKind::put;
  Peer& peer = session_.worker.peer(params_.peer);
  const Layout* theirs = params_.target.layout.get();
  // One copy has at most one strided end.
  if (own().gpu == nullptr || (theirs != nullptr && (own().layout || peer.link().self)) ||
      !takes_ipc(Selector::side_of(own(), peer), peer.link(), session_.worker.settings))
    return false;
  Endpoint& endpoint = peer.endpoint(TransportId::ipc);
  const auto [here, strided] = own().at(0, puts);
  if (theirs != nullptr) {
    std::byte* there = endpoint.map(remote, own().gpu);
    completion_.event = own().gpu->copy({puts ? there : here,
                                         puts ? here : there,
                                         header_.size,
                                         Direction::to_peer,
                                         {theirs, 0, !puts}});
    return true;
  }
  const Local local{{here, header_.size}, own().kind(), own().gpu, nullptr, strided};
  puts ? endpoint.put(local, remote, completion_, {}) : endpoint.get(local, remote, completion_);
  return true;
}

bool Access::start_on_network(const Remote& remote) {
  const bool puts = params_.kind == AccessKind::put;
  if (own().layout || params_.target.layout ||
      (!puts && header_.size < session_.worker.transports[*transport_].caps().min_get))
    return false;
  registration_ = session_.selector().prepare_for_network(own()).ref;
  if (registration_.get() == nullptr) return false;
  Endpoint& endpoint = session_.worker.peer(params_.peer).endpoint(*transport_);
  const Local local{own().range, own().kind(), own().gpu, registration_.get()};
  puts ? endpoint.put(local, remote, completion_, {}) : endpoint.get(local, remote, completion_);
  if (puts) endpoint.flush(completion_);
  return true;
}

bool Access::poll_endpoint() {
  bool over = true;
  if (const auto error = error_of([&] { over = completion_.done(); })) {
    Peer& peer = session_.worker.peer(params_.peer);
    if (Selector::refuse(*std::exchange(transport_, {}), Staging::none, peer, own().gpu, *error) ==
        0)
      throw Error{*error};
    ask_target();
    return false;
  }
  if (!over) return false;
  const bool ipc = transport_ == TransportId::ipc;
  const bool puts = params_.kind == AccessKind::put;
  if (!ipc && !puts && own().gpu != nullptr) own().gpu->flush_remote_writes();
  Counters& counters = session_.worker.counters;
  (puts ? counters.sent : counters.received)[ipc ? GPUWIRE_PATH_IPC : GPUWIRE_PATH_RDMA].add(
      header_.size);
  if (puts) counters.wire_bytes[index_of(*transport_)] += header_.size;
  return true;
}

void Access::ask_target() {
  const size_t each = header_.fragment_size();
  for (size_t offset = 0; offset < params_.operand.range.size; offset += each)
    transfers_.add_send(params_.operand.part(offset, std::min(each, header_.size - offset)));
  if (params_.compare.range.size > 0) transfers_.add_send(params_.compare);
  ActiveMessages& am = session_.worker.am();
  if (params_.target.layout) post_layout(am, params_.peer, *params_.target.layout);
  am.post(params_.peer, kAccessAm, header_);
  transfers_.start_sends(kOperandAm, header_.id);
  am.submit();
  awaits_target_ = true;
}

void Access::on_result(const Envelope& envelope) {
  if (fetched_ >= params_.result.range.size) throw_malformed("the result of a one-sided call");
  const size_t size = std::min(header_.fragment_size(), header_.size - fetched_);
  transfers_.receive(params_.result.part(fetched_, size), envelope);
  fetched_ += size;
}

void Access::on_target_done(const std::optional<Error>& error) {
  awaits_target_ = false;
  if (!error_) error_ = error;
}

bool Access::advance() noexcept {
  if (transport_) {
    error_ = error_of([&] { done_ = poll_endpoint(); });
    done_ = done_ || error_;
  } else if (transfers_.reap(error_)) {
    done_ = !awaits_target_ || (error_ && session_.worker.peer(params_.peer).departure);
  }
  if (done_) registration_ = {};
  return done_;
}

}  // namespace gw
