#include "p2p/recv.hpp"

#include "p2p/credits.hpp"

namespace gw {
namespace {

Peer& sender_of(Worker& worker, const Envelope& envelope) {
  return worker.peer(checked(envelope, worker.map.size(), worker.settings.eager_limit).sender);
}

}  // namespace

Recv::Recv(Dispatcher& dispatcher, const Buffer& buffer, const Envelope& envelope, int rank,
           int tag)
    : Transfer{dispatcher.worker(), false, &sender_of(dispatcher.worker(), envelope), rank, tag,
               envelope.size},
      dispatcher_{dispatcher},
      buffer_{buffer},
      total_{std::min(message_size(), buffer.range.size)},
      envelope_{envelope},
      from_{envelope.side()} {}

Recv::Recv(Dispatcher& dispatcher, const Buffer& buffer, Bytes message, int rank, int tag)
    : Transfer{dispatcher.worker(), false, nullptr, rank, tag, message.size()},
      dispatcher_{dispatcher},
      buffer_{buffer},
      total_{std::min(message_size(), buffer.range.size)},
      state_{State::await_payload} {
  take_payload({message});
}

const char* Recv::state_name() const {
  if (failed()) return "has failed, and winds down";
  return protocol_ != nullptr ? protocol_->state_name() : "has matched, and waits for the bytes";
}

void Recv::listen() {
  if (!std::exchange(listening_, true)) dispatcher_.listen(*this, envelope_.send);
}

void Recv::stop_listening() {
  if (std::exchange(listening_, false)) dispatcher_.stop_listening(*this, envelope_.send);
}

void Recv::take_payload(Payload payload) {
  if (peer() != nullptr) credits::give_back(*peer(), payload.credit, worker().am());
  if (state_ != State::await_payload || payload.bytes.size() != message_size())
    return fail(Error{GPUWIRE_ERR_PEER, "the sender's payload does not fit its envelope."});
  if (failed()) return;
  payload_ = std::move(payload);
  state_ = State::moving;
  protocol_ = &protocols_.emplace<EagerRecv>(context(), total_, payload_);
  take_route(std::get<EagerRecv>(protocols_).route());
}

void Recv::on_payload(Payload payload) {
  take_payload(std::move(payload));
  wake();
  worker().start(*this);
  const EagerRecv* eager = std::get_if<EagerRecv>(&protocols_);
  if (eager != nullptr && !done() && eager->needs_payload()) payload_.own(worker().pool);
}

void Recv::on_nack(const Nack& nack) {
  if (PutRecv* put = std::get_if<PutRecv>(&protocols_)) put->on_nack(nack);
  wake();
}

void Recv::on_sender_failed(const Error& error) {
  sender_waits_ = false;
  fail(error);
  if (protocol_ != nullptr) protocol_->cancel_all();
}

/// A sender that has failed has given its buffer back to the program. That is rare, so a receive
/// that needs no message from its sender listens only once it has happened.
void Recv::check_sender() {
  if (dispatcher_.any_sender_failed()) listen();
}

/// The first step after the match.
void Recv::answer() {
  own_.side = Selector::side_of(buffer_, *peer());
  const bool reads =
      total_ > 0 && reads_by_ipc(from_, own_.side, peer()->link(), worker().settings);
  sender_waits_ = delivery() == Delivery::either ? claim(reads) : delivery() != Delivery::eager;
  if (!sender_waits_) {
    state_ = State::await_payload;
    listen();
  } else if (reads && delivery() != Delivery::early_put) {
    take_route(kIpcRoute);
    owes_fin_ = true;
    state_ = State::await_key;
  } else {
    state_ = State::choosing;
  }
}

/// For a small message. False if its payload will come.
bool Recv::claim(bool reads) {
  const auto has_better_route = [&] {
    const Route route = choose_route(from_, own_.side, peer()->link(), worker().settings);
    Selector& selector = dispatcher_.selector();
    return selector.beats_payload(route, buffer_.gpu, total_) &&
           selector.has_room_for(route, buffer_.gpu, total_);
  };
  if (envelope_.address != 0 && (reads || has_better_route()))
    return worker().transports.node.raise(peer()->rank(), index_of(envelope_.send), envelope_.send);
  worker().am().post(peer()->rank(), kEagerRequestAm, envelope_.send);
  return false;
}

void Recv::choose() {
  Selector& selector = dispatcher_.selector();
  state_ = State::moving;
  owes_fin_ = true;
  own_ = {Selector::side_of(buffer_, *peer()), {}};
  if (delivery() == Delivery::early_put) return take_early_puts();
  if (total_ == 0) return;

  take_route(selector.prepare_receive(buffer_, *peer(), from_, own_));
  selector.approve(route(), peer()->rank());
  if (read_from_neighbour()) return check_sender();
  const Caps& caps = worker().transports[route().transport].caps();
  if (from_.readable && route().at_sender == Staging::none &&
      route().transport != TransportId::shm && caps.get && total_ >= caps.min_get) {
    state_ = State::await_key;
  } else {
    owes_fin_ = false;
    protocol_ = &protocols_.emplace<PutRecv>(context(), total_, route(), own_.ref.get(),
                                             envelope_.send, ++attempt_);
    listen();
  }
}

/// Between host buffers, the kernel's one copy is quicker than two through shared memory.
bool Recv::read_from_neighbour() {
  return route().path == GPUWIRE_PATH_HOST && route().transport == TransportId::shm &&
         !worker().settings.transport && from_.obstacle != Reason::strided && !buffer_.layout &&
         worker().transports.node.read(peer()->rank(), envelope_.address,
                                       buffer_.range.part(0, total_));
}

void Recv::take_early_puts() {
  const TransportId network = worker().transports.network_id();
  if (!worker().transports[network].caps().early_put) throw_malformed("an envelope");
  own_.side.refused = 0;  // The bytes are under way, whatever has failed before.
  Route chosen{GPUWIRE_PATH_HOST, network, Reason::host_memory};
  if (total_ > 0) chosen = dispatcher_.selector().prepare_receive(buffer_, *peer(), from_, own_);
  if (chosen.transport != network) throw_malformed("an envelope");
  take_route(chosen);
  protocol_ =
      &protocols_.emplace<EarlyPutRecv>(context(), total_, route(), own_.ref.get(), envelope_);
  listen();
  dispatcher_.selector().approve(route(), peer()->rank());
}

void Recv::start_get() {
  const bool own_memory = envelope_.key == 0;
  const Peer::Key* key = own_memory ? nullptr : peer()->key(envelope_.key);
  check_sender();
  if (failed() || (key == nullptr && !own_memory)) return;
  if (own_memory ? !peer()->link().self || route().transport != TransportId::ipc
                 : key->transport != route().transport) {
    from_.readable = false;
    return choose();
  }
  state_ = State::moving;
  if (route().transport != TransportId::ipc || total_ > kMaxFragment) {
    protocol_ = &protocols_.emplace<GetRecv>(context(), total_, route(), own_.ref.get(), envelope_);
    return listen();
  }
  const Remote from =
      own_memory ? Remote{nullptr, envelope_.address} : key->at(envelope_.address, total_);
  IpcRecv& ipc = protocols_.emplace<IpcRecv>(context(), total_, from);
  protocol_ = &ipc;
  // A neighbour can watch the copy itself, and then does not depend on our next call.
  NodeMemory& node = worker().transports.node;
  if (ipc.copy().timeline != nullptr && node.shares_with(peer()->rank()))
    send_fin(node.share(peer()->rank(), ipc.copy()));
}

void Recv::send_fin(const SharedEvent& event) {
  owes_fin_ = false;
  worker().am().post(peer()->rank(), kFinAm, Fin{envelope_.send, total_, event, pack(route())});
}

Step Recv::advance(Clock::time_point now) {
  if (!failed()) {
    if (state_ == State::matched) answer();
    if (state_ == State::choosing) choose();
    if (state_ == State::await_key) start_get();
  }
  if (protocol_ == nullptr) {
    if (failed() || state_ == State::moving) return conclude();
    return state_ == State::await_key ? Step::poll : Step::sleep;
  }

  if (failed() && peer() != nullptr && peer()->departure && peer()->departure->lost)
    protocol_->cancel_all();
  if (const Step step = protocol_->advance(now); step != Step::done) return step;
  if (peer() != nullptr) check_sender();
  if (protocol_->refused() == 0 || failed()) return conclude();
  // A read that lacks GPUDirect lacks it at this end, which side_of now knows.
  const bool reads = std::holds_alternative<GetRecv>(protocols_);
  from_.refused |= static_cast<uint8_t>(protocol_->refused() & (reads ? ~kGpuDirectRefused : ~0));
  protocol_ = nullptr;
  protocols_ = std::monostate{};
  state_ = State::choosing;
  return Step::poll;
}

Step Recv::conclude() {
  if (failed()) {
    if (std::exchange(sender_waits_, false)) {
      worker().am().post(peer()->rank(), kReceiverFailedAm,
                         Failure{envelope_.send, outcome_.error->code()}, text_of(*outcome_.error));
    }
  } else {
    bool by_device = route().at_receiver == Staging::none && route().transport != TransportId::ipc;
    if (const EagerRecv* eager = std::get_if<EagerRecv>(&protocols_)) {
      outcome_.route = eager->route();
      by_device = by_device && eager->written_by_device();
    }
    if (by_device && buffer_.gpu != nullptr && total_ > 0) buffer_.gpu->flush_remote_writes();
    if (owes_fin_) send_fin({});
    outcome_.size = total_;
    if (total_ < message_size()) {
      outcome_.error =
          Error{GPUWIRE_ERR_TRUNCATED, cat("the message has ", message_size(),
                                           " bytes, but the receive buffer holds only ", total_,
                                           ". Post a larger receive.")};
    }
  }
  stop_listening();
  protocol_ = nullptr;
  protocols_ = std::monostate{};
  payload_ = {};
  own_.ref = {};
  return Step::done;
}

}  // namespace gw
