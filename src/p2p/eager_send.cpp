#include "p2p/eager_send.hpp"

namespace gw {
namespace {

std::optional<PoolUse> host_pool_for(const Buffer& buffer) {
  const bool ready = buffer.range.size == 0 || (buffer.gpu == nullptr && !buffer.layout);
  return ready ? std::nullopt : std::optional{PoolUse::host_send};
}

}  // namespace

Event SmallSend::fill_lease() {
  const size_t size = buffer_.range.size;
  if (mapping_.get() == nullptr) return stage(lease_, 0, size);
  selector_.gdrcopy().read(*mapping_.get(), buffer_.range.data, {lease_.data(), size});
  worker().counters.staged_bytes += size;
  return {};
}

Step SmallSend::advance(Clock::time_point now) {
  if (!sent_) {
    if (pool_ && !staged_ && !transfer_.failed()) {
      if (!lease_) lease_ = transfer_.lease(*pool_, buffer_.gpu, buffer_.range.size);
      if (!lease_) return Step::sleep;
      staged_ = fill_lease();
    }
    if (staged_) {
      const Event event = std::exchange(*staged_, {});  // If it throws, it is over.
      if (!event.passed()) {
        staged_ = event;
        return Step::poll;
      }
    }
    if (!transfer_.failed() && !(sent_ = transmit(now))) return Step::blocked;
  }
  if (completion_.will_wake()) return Step::sleep;
  lease_ = {};
  mapping_ = {};
  if (!transfer_.failed()) completion_.done();
  return Step::done;
}

const char* SmallSend::state_name() const {
  return sent_ ? "waits for the network to take the bytes" : "waits for a copy, or for room";
}

ZcopySend::ZcopySend(const Context& context, const PreparedSide& own, const PayloadHeader& header)
    : SmallSend{context,
                own.ref.get() != nullptr ? std::nullopt : std::optional{PoolUse::gpu_send}},
      own_{own},
      header_{header} {}

bool ZcopySend::transmit(Clock::time_point) {
  const size_t size = buffer_.range.size;
  const Local payload = lease_ ? selector_.local_of(lease_, size, buffer_.gpu, own_.transport)
                               : in_place(0, size, own_.ref.get());
  if (!ActiveMessages::send(peer().endpoint(own_.transport), kPayloadAm, header_, payload,
                            &completion_))
    return false;
  worker().counters.wire_bytes[index_of(own_.transport)] += size;
  return true;
}

BcopySend::BcopySend(const Context& context, const PayloadHeader& header)
    : SmallSend{context, host_pool_for(context.buffer)}, header_{header} {}

bool BcopySend::transmit(Clock::time_point now) {
  constexpr size_t kHeaders = ActiveMessages::kOverhead + sizeof header_;
  constexpr std::chrono::microseconds kPatience{200};
  Bytes rest = bytes();
  if (peer().link().same_node) {
    // A full ring is worth waiting for only while the peer empties it.
    Endpoint& ring = peer().endpoint(TransportId::shm);
    if (kHeaders + rest.size() <= ring.max_am()) {
      const bool sent = ActiveMessages::send(ring, kPayloadAm, header_, local_of(rest), nullptr);
      if (sent) peer().ring_took_last = now;
      if (sent || now - peer().ring_took_last < kPatience) return sent;
    }
  }
  // In parts that the MPI sends without needing the peer.
  Endpoint& mpi = peer().endpoint(TransportId::mpi);
  do {
    const size_t size = std::min(rest.size(), mpi.max_am() - kHeaders);
    ActiveMessages::send(mpi, kPayloadAm, header_, local_of(rest.first(size)), &completion_);
    rest = rest.subspan(size);
  } while (!rest.empty());
  return true;
}

PlainSend::PlainSend(const Context& context, const Address& to, Lease lease)
    : SmallSend{context, host_pool_for(context.buffer), std::move(lease)}, to_{to} {}

bool PlainSend::transmit(Clock::time_point) {
  worker().transports.mpi()->send(bytes(), peer().rank(), to_, completion_);
  return true;
}

}  // namespace gw
