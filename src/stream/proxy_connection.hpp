#pragma once

#include "stream/slot_ring.hpp"
#include "transport/endpoint.hpp"

namespace gw {

/// Stands in for a peer on another node: puts each full slot into the peer's, and gives credits
/// for the slots that the GPU has emptied. Over verbs the HCA also writes the slot's word, so the
/// bytes reach the GPU with no CPU at their target. Needs the proxy's lock.
class ProxyConnection {
 public:
  /// Each connection with a peer has this many signals of its own.
  static constexpr SignalId kSignals = 16;

  /// One rank's memory: its HostWords, and the first incoming slot or the channel's buffer.
  struct Target {
    std::unique_ptr<RemoteKey> words_key;
    std::unique_ptr<RemoteKey> data_key;
    uint64_t words = 0;
    uint64_t data = 0;
  };
  struct Params {
    Transport& transport;
    int peer;
    SignalId first_signal;
    const SlotRing& out;
    const SlotRing& in;
    HostWords& words;
    Local own_words;  ///< These two give the kind and the handle.
    Local own_data;
    bool names_buffer;  ///< The packets are no data, but say what to put from `own_data`.
    StreamCounters& counters;
  };

  ProxyConnection(const Params& params, Target target);
  ProxyConnection(const ProxyConnection&) = delete;
  ProxyConnection& operator=(const ProxyConnection&) = delete;
  ~ProxyConnection();

  /// Awaits the peer's puts, and starts every connection that this end's puts will need.
  void connect();
  /// Throws if that has failed.
  bool is_connected() const { return control_.done() && !endpoint_.is_connecting(); }

  /// True if anything moved, or is about to. Throws once the peer or the link has failed.
  bool advance();
  /// Stops, and has the peer fail too.
  void report_failure();
  /// Stops. Call it until it is true: then nothing is on its way in either direction.
  bool try_close();

 private:
  /// Counted from `first_signal`. There is one for each slot, and one for each credit in flight.
  enum Signal : SignalId {
    kSlot = 0,
    kCredit = kernel::kQueueSlots,
    kFailure = kCredit + 2,
    kLast,
    kCount
  };
  struct Awaited {
    Completion completion;
    bool posted = false;
    bool needs_length = false;  ///< Only the first fragment of a slot is awaited so far.
  };
  struct Sending {
    Completion completion;
    bool needs_word = false;
  };

  Local own_words(void* word, size_t size) const;
  Remote peer_words(size_t offset) const {
    return {target_.words_key.get(), target_.words + offset};
  }
  Local own_data(std::byte* data, size_t size) const;
  Remote peer_data(uint64_t offset) const {
    return {target_.data_key.get(), target_.data + offset};
  }

  SignalId slot_signal(uint64_t n) const {
    return kSlot + static_cast<SignalId>(n % params_.in.slot_count);
  }
  void signal(SignalId signal);
  void await(SignalId signal);
  /// True while a slot has begun to arrive.
  bool await_rest();
  bool take(SignalId signal);
  void start_put(uint64_t n);
  void put_with_word(uint64_t n, size_t size);
  void put_from_buffer(uint64_t n);
  bool send();
  bool receive();
  bool drain();

  Params params_;
  Target target_;
  Endpoint& endpoint_;
  bool two_sided_;
  uint64_t slots_per_credit_;

  std::array<Awaited, kCount> awaited_;
  std::array<Sending, kernel::kQueueSlots> sending_;
  Completion control_;  ///< Of the puts that are no data.

  uint64_t started_ = 0;
  uint64_t sent_ = 0;
  uint64_t credits_ = 0;
  uint64_t signalled_ = 0;
  uint64_t received_ = 0;
  uint64_t emptied_ = 0;
  uint64_t puts_sent_ = 0;  ///< These two count the puts that need an await_signal.
  uint64_t puts_taken_ = 0;
  enum class State : uint8_t { open, stopped, draining, cancelling, closed } state_ = State::open;
};

}  // namespace gw
