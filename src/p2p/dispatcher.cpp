#include "p2p/dispatcher.hpp"

#include "p2p/credits.hpp"
#include "p2p/recv.hpp"
#include "p2p/send.hpp"

namespace gw {

Dispatcher::Dispatcher(Worker& worker)
    : worker_{worker}, selector_{worker}, incoming_{&worker.pool} {
  worker.check_peer = credits::end_stall;
  ActiveMessages& am = worker.am();
  for (const AmId id : {kFinAm, kCtsAm, kEagerRequestAm, kReceiverFailedAm})
    am.listen(id, [this, id](AmMessage& message) { to_sender(id, message); });
  am.listen(kPayloadAm, [this](AmMessage& message) { on_payload(message); });
  am.listen(kNackAm, [this](AmMessage& message) {
    const auto nack = take<Nack>(message.bytes);
    const auto found = incoming_.find({message.peer, nack.send});
    if (found != incoming_.end() && found->second.recv != nullptr)
      found->second.recv->on_nack(nack);
  });
  am.listen(kSenderFailedAm, [this](AmMessage& message) {
    const Error error = peer_failure(message.bytes, true, message.peer);
    Incoming& incoming = incoming_[{message.peer, take<TransferId>(message.bytes)}];
    incoming.failure = error;
    any_sender_failed_ = true;
    if (incoming.recv != nullptr) incoming.recv->on_sender_failed(error);
  });
  am.listen(kCreditAm, [this](AmMessage& message) {
    credits::regain(worker_.peer(message.peer), take<size_t>(message.bytes));
  });
}

void Dispatcher::to_sender(AmId id, const AmMessage& message) {
  Bytes head = message.bytes;
  Transfer* transfer = worker_.find(take<TransferId>(head));
  if (transfer == nullptr || !transfer->sending() || transfer->peer()->rank() != message.peer)
    return;
  try {
    static_cast<Send*>(transfer)->on_message(id, message.bytes);
    transfer->wake();
  } catch (const Error& error) {
    transfer->fail(error);
  }
}

void Dispatcher::on_payload(AmMessage& message) {
  const auto header = take<PayloadHeader>(message.bytes);
  const Bytes part = message.bytes;
  Incoming& incoming = incoming_[{message.peer, header.send}];
  Payload& payload = incoming.payload;
  const size_t before = payload.bytes.size();
  if (incoming.whole) return;  // It has been repeated, since its rail has failed.
  if (header.size > worker_.settings.eager_limit ||
      (part.size() != header.size && before + part.size() > header.size)) {
    throw_malformed("a payload");
  }

  if (part.size() == header.size) {
    payload = {part, message.buffer != nullptr,
               message.buffer != nullptr ? message.buffer->keep() : nullptr};
  } else if (!part.empty()) {
    // Room for the longest, since each part has a header of its own, which may say anything.
    if (before == 0) payload.copy = {worker_.pool, worker_.settings.eager_limit};
    std::memcpy(payload.copy.data() + before, part.data(), part.size());
    payload.bytes = {payload.copy.data(), before + part.size()};
  }
  if (payload.bytes.size() < header.size) return worker_.keep_resident_kernel();
  payload.credit = header.credit;
  incoming.whole = true;
  if (incoming.recv != nullptr) return incoming.recv->on_payload(std::move(payload));
  payload.own(worker_.pool);
}

void Dispatcher::listen(Recv& recv, TransferId send) {
  Incoming& incoming = incoming_[{recv.peer()->rank(), send}];
  incoming.recv = &recv;
  if (incoming.failure) recv.on_sender_failed(*incoming.failure);
  if (incoming.whole) recv.take_payload(std::move(incoming.payload));
}

void Dispatcher::stop_listening(const Recv& recv, TransferId send) {
  incoming_.erase({recv.peer()->rank(), send});
}

}  // namespace gw
