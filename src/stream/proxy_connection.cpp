#include "stream/proxy_connection.hpp"

#include <algorithm>

namespace gw {
namespace {

constexpr size_t kHeader = sizeof(kernel::SlotHeader);
/// From here on, several rails save more time than the flush costs that must precede the word.
constexpr size_t kShortestStriped = 1 * MiB;
/// A two-sided put starts with a fragment that an MPI on TCP sends without a handshake. It gives
/// the length of the rest, and keeps the target's proxy awake for it.
constexpr size_t kFirstFragment = 60 * KiB;

}  // namespace

ProxyConnection::ProxyConnection(const Params& params, Target target)
    : params_{params},
      target_{std::move(target)},
      endpoint_{params.transport.endpoint(params.peer)},
      two_sided_{params.transport.caps().two_sided},
      slots_per_credit_{divide_up(params.in.slot_count, 2)} {
  static_assert(kCount <= kSignals);
}

/// The endpoint must not keep a pointer to a completion.
ProxyConnection::~ProxyConnection() {
  if (state_ != State::closed)
    endpoint_.abort(Error{GPUWIRE_ERR_PEER, "rank ", params_.peer, " has stopped answering."});
}

Local ProxyConnection::own_words(void* word, size_t size) const {
  Local local = params_.own_words;
  local.range = {static_cast<std::byte*>(word), size};
  return local;
}

Local ProxyConnection::own_data(std::byte* data, size_t size) const {
  Local local = params_.own_data;
  local.range = {data, size};
  return local;
}

void ProxyConnection::connect() {
  for (SignalId signal = two_sided_ ? kSlot : kCredit; signal < kCount; ++signal) {
    if (signal >= kCredit || signal < params_.in.slot_count) await(signal);
  }
  if (two_sided_) return;
  const SignalWord unused{own_words(&params_.words.puts_sent, 1),
                          peer_words(offsetof(HostWords, ignored))};
  endpoint_.put(unused.value, unused.target, control_, {});
  endpoint_.put_signal(own_data(nullptr, 0), peer_data(0), unused, control_);
  if (const SlotRing& out = params_.out; out.slot_size >= kShortestStriped)
    endpoint_.put(own_data(out.slots, std::min(out.slot_size, 4 * kShortestStriped)), peer_data(0),
                  control_, {});
}

void ProxyConnection::signal(SignalId signal) {
  const bool last = signal == kLast;
  if (last) params_.words.puts_sent = puts_sent_;
  ++puts_sent_;
  endpoint_.put(own_words(&params_.words.puts_sent, last || !two_sided_ ? sizeof puts_sent_ : 0),
                peer_words(last ? offsetof(HostWords, puts_of_peer) : offsetof(HostWords, ignored)),
                control_, params_.first_signal + signal);
}

void ProxyConnection::await(SignalId signal) {
  const Local to =
      signal < kCredit
          ? own_data(params_.in.slot(signal) - kHeader,
                     std::min(kFirstFragment, kHeader + params_.in.slot_size))
          : own_words(&params_.words.puts_of_peer, signal == kLast ? sizeof puts_sent_ : 0);
  endpoint_.await_signal(to, params_.first_signal + signal, awaited_[signal].completion);
  awaited_[signal].posted = true;
  awaited_[signal].needs_length = signal < kCredit;
}

bool ProxyConnection::await_rest() {
  const SlotRing& in = params_.in;
  bool any_on_its_way = false;
  for (SignalId signal = kSlot; signal < kCredit; ++signal) {
    Awaited& awaited = awaited_[signal];
    if (awaited.needs_length && awaited.completion.done()) {
      awaited.needs_length = false;
      const auto* header = reinterpret_cast<kernel::SlotHeader*>(in.slot(signal)) - 1;
      const size_t size = kHeader + std::min<size_t>(header->length, in.slot_size);
      if (size > kFirstFragment) {
        endpoint_.await_signal(
            own_data(in.slot(signal) - kHeader + kFirstFragment, size - kFirstFragment),
            params_.first_signal + signal, awaited.completion);
      }
    }
    any_on_its_way = any_on_its_way || (awaited.posted && !awaited.needs_length);
  }
  return any_on_its_way;
}

/// True once for each put that has come with this signal.
bool ProxyConnection::take(SignalId signal) {
  Awaited& awaited = awaited_[signal];
  if (!awaited.posted || awaited.needs_length || !awaited.completion.done()) return false;
  awaited.posted = false;
  if (signal != kLast) ++puts_taken_;
  if (signal >= kCredit && signal < kFailure) await(signal);
  return true;
}

bool ProxyConnection::advance() {
  if (state_ != State::open) return state_ != State::stopped;
  if (take(kFailure))
    throw Error{GPUWIRE_ERR_PEER, "rank ", params_.peer, " has failed. Look for the error there."};
  const bool sends = send();
  return receive() || sends || !control_.done();
}

bool ProxyConnection::send() {
  const SlotRing& out = params_.out;
  while (take(kCredit + credits_ % 2)) ++credits_;
  const uint64_t allowed =
      params_.names_buffer ? sent_ : std::min(sent_, credits_ * slots_per_credit_);
  while (started_ < allowed + out.slot_count && out.is_full(started_)) start_put(started_++);
  const bool any = sent_ < started_;
  while (sent_ < started_ && sending_[sent_ % out.slot_count].completion.done()) {
    if (std::exchange(sending_[sent_ % out.slot_count].needs_word, false)) {
      put_with_word(sent_, 0);
    } else {
      out.word(sent_) = out.emptied_value(sent_);
      ++sent_;
    }
  }
  return any;
}

void ProxyConnection::start_put(uint64_t n) {
  params_.counters.proxy_puts.fetch_add(1, std::memory_order_relaxed);
  if (params_.names_buffer) return put_from_buffer(n);
  const SlotRing& out = params_.out;
  const size_t size = kHeader + out.length(n);
  if (!two_sided_ && out.length(n) < kShortestStriped) return put_with_word(n, size);
  const auto index = static_cast<SignalId>(n % out.slot_count);
  Sending& sending = sending_[index];
  const Local from = own_data(out.slot(n) - kHeader, size);
  if (two_sided_) {
    reinterpret_cast<kernel::SlotHeader*>(from.range.data)->length =
        static_cast<uint32_t>(out.length(n));
    const auto put = [&](size_t offset, size_t part) {
      endpoint_.put(own_data(from.range.data + offset, part), {}, sending.completion,
                    params_.first_signal + kSlot + index);
    };
    ++puts_sent_;
    put(0, std::min(size, kFirstFragment));
    if (size > kFirstFragment) put(kFirstFragment, size - kFirstFragment);
    return;
  }
  endpoint_.put(from, peer_data(out.offset_of(n) - kHeader), sending.completion, {});
  endpoint_.flush(sending.completion);
  sending.needs_word = true;
}

void ProxyConnection::put_with_word(uint64_t n, size_t size) {
  const SlotRing& out = params_.out;
  const size_t index = n % out.slot_count;
  auto* value = new (&params_.words.values[index]) uint32_t{out.full_value(n)};
  endpoint_.put_signal(own_data(out.slot(n) - kHeader, size), peer_data(out.offset_of(n) - kHeader),
                       {own_words(value, sizeof *value),
                        peer_words(offsetof(HostWords, in) + index * sizeof(SlotWord))},
                       sending_[index].completion);
}

void ProxyConnection::put_from_buffer(uint64_t n) {
  const auto& put = *reinterpret_cast<const kernel::abi::Packet*>(params_.out.slot(n));
  const size_t index = n % params_.out.slot_count;
  uint64_t& value = params_.words.values[index] = signalled_ += put.signal;
  endpoint_.put_signal(own_data(params_.own_data.range.data + put.from, put.size),
                       peer_data(put.to),
                       {own_words(&value, put.signal != 0 ? sizeof value : 0),
                        peer_words(offsetof(HostWords, signals))},
                       sending_[index].completion);
}

bool ProxyConnection::receive() {
  const SlotRing& in = params_.in;
  const uint64_t before = received_ + emptied_;
  const bool receives = await_rest();
  for (; received_ < emptied_ + in.slot_count && take(slot_signal(received_)); ++received_)
    in.word(received_) = in.full_value(received_);
  // A slot is not written again before its credit, so its word stays as the GPU has left it.
  while (in.is_emptied(emptied_)) {
    if (two_sided_) await(slot_signal(emptied_));
    if (++emptied_ % slots_per_credit_ == 0)
      signal(kCredit + (emptied_ / slots_per_credit_ - 1) % 2);
  }
  return received_ + emptied_ != before || receives;
}

void ProxyConnection::report_failure() {
  if (state_ != State::open) return;
  state_ = State::stopped;
  signal(kFailure);
}

/// A two-sided put that nobody has taken would go to a later connection with the same signals.
bool ProxyConnection::drain() {
  await_rest();
  for (SignalId signal = 0; signal < kCount; ++signal) take(signal);
  return control_.done() && !awaited_[kLast].posted &&
         (!two_sided_ || puts_taken_ == params_.words.puts_of_peer) &&
         std::all_of(sending_.begin(), sending_.end(),
                     [](const Sending& s) { return s.completion.done(); });
}

bool ProxyConnection::try_close() {
  if (state_ <= State::stopped) {
    state_ = State::draining;
    signal(kLast);
    // A later flush would otherwise read the peer's memory of this connection.
    if (!two_sided_) endpoint_.flush(control_);
  }
  if (state_ == State::draining && drain()) {
    state_ = State::cancelling;
    for (SignalId signal = 0; signal < kCount; ++signal) {
      if (awaited_[signal].posted)
        endpoint_.cancel(params_.first_signal + signal, awaited_[signal].completion);
    }
  }
  if (state_ == State::cancelling &&
      std::all_of(awaited_.begin(), awaited_.end(),
                  [](const Awaited& a) { return a.completion.done(); }))
    state_ = State::closed;
  return state_ == State::closed;
}

}  // namespace gw
