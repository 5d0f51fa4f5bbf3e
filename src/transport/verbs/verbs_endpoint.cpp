#include "transport/verbs/verbs_endpoint.hpp"

namespace gw {
namespace {

/// A shorter stripe would not repay the cost of its own completion.
constexpr size_t kSmallestStripe = 256 * KiB;
/// Adaptive routing spreads only plain writes, so a longer one leaves its signal to an empty write.
constexpr size_t kLongestWithSignal = 8 * KiB;
/// The first few peers get a connection for their first small message, and others for this one.
/// So one all-to-all does not use up what the rank's neighbours need.
constexpr unsigned kFirstPeers = 8;
constexpr unsigned kMessagesOfANeighbour = 16;

const std::shared_ptr<PeerKey>& key_of(const Remote& remote) {
  if (remote.key == nullptr) throw_malformed("a request for verbs");
  return static_cast<UnpackedKey*>(remote.key)->key;
}

}  // namespace

VerbsEndpoint::VerbsEndpoint(Shared& shared, int peer)
    : shared_{shared},
      wireup_{shared.wireup},
      connections_{wireup_.connections()},
      peer_{peer},
      awaited_{shared.pool},
      waiting_{&shared.pool} {}

const Rail* VerbsEndpoint::rail_to_ring(Gpu* gpu) {
  if (gpu == gpu_ && rail_ != nullptr) return rail_;
  VerbsDomain& domain = wireup_.domain();
  const MemParams memory{{}, gpu != nullptr ? GPUWIRE_MEMORY_DEVICE : GPUWIRE_MEMORY_PINNED, gpu};
  gpu_ = gpu;
  rail_ = domain.serving(memory).front();
  if (!ring_rail_ || to_ring(rail_) != nullptr) return rail_;
  const auto may_reach = [&](const Rail* rail) {
    if (rail == nullptr || !domain.may_use(*rail, memory)) return false;
    const RailPair pair{peer_, rail->index(), *ring_rail_};
    return !wireup_.has_failed(pair) && !(pair.crosses() && domain.rails_seem_isolated());
  };
  if (!may_reach(rail_)) rail_ = domain.rail(*ring_rail_);
  if (!may_reach(rail_)) rail_ = nullptr;
  return rail_;
}

Connection* VerbsEndpoint::to_ring(const Rail* rail) const {
  Connection* found = nullptr;
  connections_.for_each_to(peer_, [&](Connection& link) {
    if (found == nullptr && link.is_open() && link.pair().theirs == ring_rail_ &&
        (rail == nullptr || &link.rail() == rail))
      found = &link;
  });
  return found;
}

bool VerbsEndpoint::is_connected(Gpu* gpu) {
  const Rail* rail = rail_to_ring(gpu);
  if (rail == nullptr) return false;
  if (to_ring(rail) != nullptr) return true;
  if (!wants_ring_ &&
      (++small_messages_ >= kMessagesOfANeighbour || shared_.first_peers < kFirstPeers)) {
    ++shared_.first_peers;
    wants_ring_ = true;
  }
  if (wants_ring_ && std::find(asked_.begin(), asked_.end(), rail) == asked_.end()) {
    asked_.push_back(rail);
    wireup_.ask_for_ring(*rail, peer_);
  }
  return false;
}

bool VerbsEndpoint::is_connecting() {
  bool any = false;
  connections_.for_each_to(peer_, [&](const Connection& link) { any = any || !link.is_open(); });
  return any;
}

bool VerbsEndpoint::am(Bytes header, const Local& payload, Completion* completion) {
  const bool gathers = payload.handle != nullptr;
  const Rail* rail = gathers ? rail_to_ring(payload.gpu) : nullptr;
  Connection* link = gathers && rail == nullptr ? nullptr : to_ring(rail);
  if (link == nullptr && gathers && link_failure_) throw Error{*link_failure_};
  if (link == nullptr || !link->has_room()) return false;
  Work work{IBV_WR_SEND, completion};
  if (gathers) {
    work.entries[1] = {payload.range.begin(), static_cast<uint32_t>(payload.range.size),
                       handle_of(payload).on(link->rail()).lkey};
  }
  work.slot = connections_.slots().take();
  if (work.slot == nullptr) return false;
  std::byte* end = std::copy(header.begin(), header.end(), work.slot);
  if (!gathers) end = std::copy_n(payload.range.data, payload.range.size, end);
  work.entries[0] = connections_.slots().entry(link->rail(), work.slot, end - work.slot);
  link->add(work);
  connections_.mark(*link);
  connections_.submit();
  return true;
}

void VerbsEndpoint::put(const Local& from, const Remote& to, Completion& completion,
                        std::optional<SignalId> signal) {
  start(
      {Operation::put, &completion, from.range, &handle_of(from), key_of(to), to.address, signal});
}

void VerbsEndpoint::put_signal(const Local& from, const Remote& to, const SignalWord& word,
                               Completion& completion) {
  Operation operation{Operation::put,   &completion, from.range,
                      &handle_of(from), key_of(to),  to.address};
  operation.word = word;
  start(std::move(operation));
}

void VerbsEndpoint::get(const Local& to, const Remote& from, Completion& completion) {
  if (on_gpu(to.kind) && to.range.size < kSmallestRead)
    throw Error{GPUWIRE_ERR_UNSUPPORTED, "an HCA cannot read so few bytes into GPU memory."};
  start({Operation::get, &completion, to.range, &handle_of(to), key_of(from), from.address});
}

void VerbsEndpoint::atomic(const AtomicOp& op, const Remote& target, Completion& completion) {
  start({Operation::atomic, &completion, {}, nullptr, key_of(target), target.address, {}, op});
}

void VerbsEndpoint::flush(Completion& completion) { start({Operation::flush, &completion}); }

void VerbsEndpoint::await_signal(const Local&, SignalId signal, Completion& completion) {
  if (failure_) throw Error{*failure_};
  awaited_.add(signal, completion);
}

void VerbsEndpoint::start(Operation operation) {
  if (failure_) throw Error{*failure_};
  if (!try_start(operation)) keep(std::move(operation));
}

void VerbsEndpoint::keep(Operation operation) {
  operation.completion->add();
  operation.waits_since = Clock::now();
  waiting_.push_back(std::move(operation));
}

bool VerbsEndpoint::try_start(Operation& operation) {
  if (operation.kind == Operation::flush) {
    if (!waiting_.empty() && &waiting_.front() != &operation) return false;
    connections_.for_each_to(peer_, [&](Connection& link) {
      link.add_flush(*operation.completion);
      connections_.mark(link);
    });
    return true;
  }
  // Atomics are atomic only among those that one HCA serves.
  const bool is_atomic = operation.kind == Operation::atomic;
  // Only one queue pair keeps its writes in order, so a put with a word is not striped.
  const size_t most = std::clamp<size_t>(operation.local.size / kSmallestStripe, 1,
                                         operation.word ? 1 : kMostRails);
  const LaneRequest request{
      peer_, operation.handle, operation.key,
      most,  is_atomic,        operation.word ? key_of(operation.word->target) : nullptr};
  Lanes lanes = choose_lanes(wireup_, request);
  const std::chrono::seconds patience{shared_.settings.link_timeout};
  if (lanes.count + lanes.awaited == 0 &&
      Clock::now() < operation.waits_since.value_or(Clock::now()) + patience &&
      wireup_.forgive_slow_lookups(peer_)) {
    lanes = choose_lanes(wireup_, request);
  }
  if (lanes.count + lanes.awaited == 0) {
    throw Error{GPUWIRE_ERR_UNSUPPORTED, "no pair of ports reaches both buffers. ",
                wireup_.first_failure(peer_)};
  }
  // With a lane at hand it does not wait for more, since the peer may be computing.
  if (lanes.count == 0 || (lanes.awaited > 0 && operation.waits_since)) return false;
  is_atomic ? add_atomic(operation, lanes.open[0]) : add_stripes(operation, lanes);
  if (operation.word) add_word(operation, lanes.open[0]);
  return true;
}

void VerbsEndpoint::add_stripes(const Operation& operation, const Lanes& lanes) {
  const size_t size = operation.local.size;
  const size_t stride = round_up(size / lanes.count + 1, 4 * KiB);
  const bool reads = operation.kind == Operation::get;
  for (size_t i = 0; i < lanes.count; ++i) {
    const auto& [link, lkey, rkey, word_rkey] = lanes.open[i];
    const Port& port = link->rail().port();
    const size_t most = port.attributes.max_msg_sz;
    const size_t end = std::min(size, (i + 1) * stride);
    for (size_t offset = i * stride, length = 0; offset < end; offset += length) {
      // What is left for the last request must not be too short to read.
      length = end - offset <= most ? end - offset : std::min(most, end - offset - kSmallestRead);
      Work work{reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
                operation.completion,
                {ibv_sge{operation.local.begin() + offset, static_cast<uint32_t>(length), lkey}},
                operation.address + offset,
                rkey};
      if (reads) std::tie(work.handle, work.key) = std::tie(operation.handle, operation.key);
      if (operation.signal && offset + length == end) {
        if (length > kLongestWithSignal && !port.is_roce()) {
          link->add(work);
          work.entries = {};
        }
        work.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
        work.immediate = static_cast<uint32_t>(lanes.count << kSignalBits | *operation.signal);
      }
      link->add(work);
    }
    connections_.mark(*link);
  }
}

void VerbsEndpoint::add_word(const Operation& operation, const Lane& lane) {
  const auto& [value, target] = *operation.word;
  if (value.range.size == 0) return;
  const uint32_t lkey = handle_of(value).on(lane.connection->rail()).lkey;
  lane.connection->add(
      {IBV_WR_RDMA_WRITE,
       operation.completion,
       {ibv_sge{value.range.begin(), static_cast<uint32_t>(value.range.size), lkey}},
       target.address,
       lane.word_rkey});
}

void VerbsEndpoint::add_atomic(const Operation& operation, const Lane& lane) {
  const Rail& rail = lane.connection->rail();
  if ((rail.remote_access() & IBV_ACCESS_REMOTE_ATOMIC) == 0)
    throw Error{GPUWIRE_ERR_UNSUPPORTED, rail.port().facts.name, " has no atomics."};
  std::byte* slot = connections_.slots().take();
  if (slot == nullptr) throw Error{GPUWIRE_ERR_NO_MEMORY, "too many atomics are in flight."};
  const AtomicOp& op = operation.atomic_op;
  lane.connection->add(
      {op.kind == AtomicOp::fetch_add ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP,
       operation.completion,
       {connections_.slots().entry(rail, slot, sizeof(uint64_t))},
       operation.address,
       lane.rkey,
       0,
       slot,
       op});
  connections_.mark(*lane.connection);
}

void VerbsEndpoint::abort(const Error& error) {
  if (!failure_) failure_ = error;
  wireup_.drop(peer_, error);
  for (; !waiting_.empty(); waiting_.pop_front()) waiting_.front().completion->fail(error);
  awaited_.fail_all(error);
}

void VerbsEndpoint::on_change() {
  ring_rail_ = wireup_.ring_rail_of(peer_);
  rail_ = nullptr;
  if (connections_.first_to(peer_) == nullptr)
    asked_.clear();  // A slow lookup deserves another try.
  if (to_ring(nullptr) != nullptr) shared_.am.prefer(peer_, *this);
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    bool started = true;
    const auto error = error_of([&] { started = try_start(*next); });
    if (started) error ? next->completion->fail(*error) : next->completion->complete();
    next = started ? waiting_.erase(next) : std::next(next);
  }
}

void VerbsEndpoint::on_signal(uint32_t immediate) {
  awaited_.arrive(immediate & ((1U << kSignalBits) - 1), immediate >> kSignalBits);
}

/// A write must not be repeated: the first may have arrived, and its target may be in other use.
bool VerbsEndpoint::repeat(const Work& work) {
  const ibv_sge& first = work.entries[0];
  const Range local{pointer_to(first.addr), first.length};
  if (work.key) {
    keep({Operation::get, work.completion, local, work.handle, work.key, work.address});
  } else if (work.opcode == IBV_WR_SEND && work.completion == nullptr) {
    shared_.am.repeat(peer_, {local.data, local.size});
  }
  return work.key != nullptr;
}

void VerbsEndpoint::on_link_failure(const Error& why) {
  link_failure_ = why;
  recovery_due_ = Clock::now() + std::chrono::seconds{shared_.settings.link_timeout};
}

bool VerbsEndpoint::check_recovery(Clock::time_point now) {
  if (failure_ || !recovery_due_) return false;
  bool recovered = false;
  connections_.for_each_to(
      peer_, [&](const Connection& link) { recovered = recovered || link.is_open(); });
  if (!recovered) {
    if (now < *recovery_due_ && choose_lanes(wireup_, {peer_, nullptr, nullptr}).awaited > 0)
      return true;
    wireup_.give_up(peer_, *link_failure_);
  }
  recovery_due_.reset();
  return false;
}

}  // namespace gw
