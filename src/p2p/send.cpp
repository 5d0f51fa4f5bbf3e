#include "p2p/send.hpp"

#include "p2p/credits.hpp"

namespace gw {

Send::Send(Selector& selector, Worker& worker, const Buffer& buffer, Peer& peer, int rank, int tag,
           const SendOptions& options)
    : Transfer{worker, true, &peer, rank, tag, buffer.range.size},
      selector_{selector},
      buffer_{buffer} {
  const size_t size = outcome_.size = buffer.range.size;
  const bool small = !options.synchronous && size <= worker.settings.eager_limit;
  // Within a node, one kernel that reads our buffer is quicker than a CUDA copy at each end.
  const bool direct =
      size > 0 && takes_ipc(Selector::side_of(buffer, peer), peer.link(), worker.settings) &&
      worker.transports.node.shares_with(peer.rank()) && index_of(id()) < NodeMemory::kWords;
  if (!small || (direct && !selector.skips_ipc(buffer, peer, options.may_wait))) {
    prepare_rendezvous(options, small);
  } else if (credits::cover(peer, size)) {
    start_eager(options);
  } else {
    envelope_.delivery = static_cast<unsigned>(Delivery::either);
    awaits_fin_ = wants_credit_ = true;
  }

  const Side& side = own_.side;
  envelope_.send = id();
  envelope_.size = size & ((uint64_t{1} << 48) - 1);
  envelope_.sender = worker.rank();
  envelope_.kind = buffer.kind() & 7U;
  envelope_.obstacle = static_cast<unsigned>(side.obstacle) & 31U;
  envelope_.refused = side.refused & 31U;
  envelope_.readable = side.readable;
}

void Send::start_eager(const SendOptions& options) {
  const size_t size = buffer_.range.size;
  credits::spend(*peer(), size);

  const TransportId network = worker().transports.network_id();
  if (selector_.may_send_zcopy(buffer_, *peer()) &&
      peer()->endpoint(network).is_connected(buffer_.gpu)) {
    own_ = selector_.prepare_for_network(buffer_);
    if (const Route route = selector_.best_route(own_.side, *peer());
        route.path == GPUWIRE_PATH_RDMA) {
      take_route(route);
      protocol_ = &protocols_.emplace<ZcopySend>(context(), own_, make_header());
      return;
    }
  }

  take_route({});
  SmallSend* send = nullptr;
  // To the rank itself, Open MPI sends less than 1 KiB without its receive.
  if (options.plain != nullptr && !peer()->link().self && credits::allow_plain(*peer()) &&
      size <= worker().map.mpi_eager_limit(peer()->rank())) {
    const bool ready = size == 0 || (buffer_.gpu == nullptr && !buffer_.layout);
    Lease copy;
    if (!ready && (options.may_wait || buffer_.gpu == nullptr))
      error_of([&] { copy = worker().try_lease(PoolUse::host_send, buffer_.gpu, size); });
    if (ready || copy)
      send = &protocols_.emplace<PlainSend>(context(), plain_ = *options.plain, std::move(copy));
  }
  if (send == nullptr) send = &protocols_.emplace<BcopySend>(context(), make_header());
  // The messages of a burst are quicker by one kernel than by the CPU's reads.
  if (options.may_wait) send->read_through(selector_.map_source_for_cpu(buffer_));
  protocol_ = send;
}

const PayloadHeader& Send::make_header() {
  return header_ = {id(), static_cast<uint32_t>(buffer_.range.size), credits::report(*peer())};
}

void Send::prepare_rendezvous(const SendOptions& options, bool small) {
  const size_t size = buffer_.range.size;
  Delivery delivery = small ? Delivery::either : Delivery::rendezvous;
  awaits_fin_ = true;
  may_withdraw_ = small;
  if (size > 0) own_ = selector_.prepare_send(buffer_, *peer());

  envelope_.address = buffer_.range.begin();
  if (own_.side.readable && own_.ref.get() != nullptr) {
    envelope_.key = peer()->export_key(own_.transport, *own_.ref.get());
  } else if (worker().transports[own_.transport].caps().early_put && !options.revocable &&
             !takes_ipc(own_.side, peer()->link(), worker().settings) &&
             selector_.best_route(own_.side, *peer()).at_sender == Staging::none &&
             peer()->endpoint(own_.transport).is_connected(buffer_.gpu)) {
    delivery = Delivery::early_put;
    envelope_.key = peer()->last_signal + 1;
    peer()->last_signal +=
        static_cast<uint32_t>(divide_up(size, early_put_size(worker().settings)));
    protocol_ = &protocols_.emplace<EarlyPutSend>(context(), own_, envelope_.key);
  }
  envelope_.delivery = static_cast<unsigned>(delivery) & 3U;
}

void Send::send_payload() {
  awaits_fin_ = may_withdraw_ = wants_credit_ = false;
  own_.ref = {};
  start_eager({});
}

bool Send::unmatched() const { return awaits_fin_ && !may_withdraw_; }

const char* Send::state_name() const {
  if (failed()) return "has failed, and winds down";
  if (protocol_ != nullptr) return protocol_->state_name();
  return awaits_fin_ ? "waits for the receive to be posted" : "waits for the receiver's copy";
}

void Send::on_message(AmId id, Bytes message) {
  if (id == kReceiverFailedAm) {
    peer_knows_ = true;
    throw peer_failure(message, false, peer()->rank());
  }
  if (id == kEagerRequestAm) {
    if (envelope_.delivery == static_cast<unsigned>(Delivery::either) && awaits_fin_ && !failed())
      send_payload();
  } else if (id == kFinAm) {
    const auto fin = take<Fin>(message);
    if (!std::exchange(awaits_fin_, false)) return;
    take_route(unpack(fin.route));
    fin_event_ = worker().transports.node.event_of(peer()->rank(), fin.event);
    worker().counters.wire_bytes[index_of(route().transport)] += fin.total;
  } else if (!failed()) {
    const auto cts = take<Cts>(message);
    const Route asked = unpack(cts.route);
    if (protocol_ == nullptr && std::exchange(awaits_fin_, false)) {
      protocol_ = &protocols_.emplace<PutSend>(context(), own_);
    } else if (!std::holds_alternative<PutSend>(protocols_)) {
      throw_malformed("a request for bytes");
    }
    if (cts.offset == 0) take_route(asked);
    std::get<PutSend>(protocols_).add(cts, asked);
  }
}

/// A receiver that is already waiting claims a small message within a round trip, and a little
/// later for each one ahead of it. The send must not depend on a receiver that is not.
Step Send::await_receiver(Clock::time_point now) {
  if (!awaits_fin_) return fin_event_.passed() ? Step::done : step_for_copy(message_size());
  if (wants_credit_) return withdraw(now);
  if (!may_withdraw_) return Step::sleep;
  // The first step is part of the call that posts the message, and has no time of its own.
  if (steps_ < 2 && ++steps_ == 1) return Step::poll;
  if (deadline_ == Clock::time_point{})
    deadline_ = now + std::chrono::microseconds{6 + 6 * std::min<size_t>(worker().sends(), 256)};
  if (now < deadline_) return Step::timer;

  may_withdraw_ = false;
  return withdraw(now);
}

/// Sends the payload unasked, once there is credit for it, unless the receiver has claimed it.
Step Send::withdraw(Clock::time_point now) {
  wants_credit_ = !credits::cover(*peer(), buffer_.range.size);
  if (wants_credit_) return Step::credit;
  if (envelope_.address != 0 &&
      !worker().transports.node.raise(worker().rank(), index_of(id()), id())) {
    return Step::sleep;
  }
  send_payload();
  return protocol_->advance(now);
}

/// A payload whose rail has failed goes again by the MPI. The receiver drops a second copy.
Step Send::advance_protocol(Clock::time_point now) {
  try {
    return protocol_->advance(now);
  } catch (const Error& error) {
    if (error.code() != GPUWIRE_ERR_NETWORK || failed() ||
        !std::holds_alternative<ZcopySend>(protocols_))
      throw;
  }
  take_route({});
  protocol_ = &protocols_.emplace<BcopySend>(context(), header_);
  return protocol_->advance(now);
}

Step Send::advance(Clock::time_point now) {
  if (const Step step = protocol_ != nullptr ? advance_protocol(now) : Step::done;
      step != Step::done)
    return step;
  if (const Step step = failed() ? Step::done : await_receiver(now); step != Step::done)
    return step;

  if (failed() && !std::exchange(peer_knows_, true)) {
    // A receiver learns of a plain message that never left from an envelope in its place. One
    // that has departed needs it too: as it closes, it receives every message that was counted.
    if (holds_order() && outcome_.error->mpi_code() == 0)
      worker().transports.mpi()->send(bytes_of(envelope_), peer()->rank(), plain_, envelope_sent_);
    if (!peer()->departure) {
      worker().am().post(peer()->rank(), kSenderFailedAm, Failure{id(), outcome_.error->code()},
                         text_of(*outcome_.error));
    }
  }
  if (envelope_sent_.will_wake()) return Step::sleep;
  if (!failed()) envelope_sent_.done();
  own_.ref = {};
  return Step::done;
}

}  // namespace gw
