// A transport has an endpoint for each peer, which carries active messages and reaches the peer's
// memory. It knows nothing of tags, matching or staging.
#pragma once

#include "base/bytes.hpp"
#include "memory/domain.hpp"

namespace gw {

/// The most that one put or get moves.
inline constexpr size_t kMaxFragment = 1 * GiB;

/// This rank's end of an operation.
struct Local {
  Range range;
  gpuwire_memory kind = GPUWIRE_MEMORY_PAGEABLE;
  Gpu* gpu = nullptr;
  MemHandle* handle = nullptr;  ///< Where Transport::needs_handle says so.
  Strided strided{};            ///< Only with Caps::packs.
};

inline Local local_of(Bytes bytes) {
  return {{pointer_to(address_of(bytes.data())), bytes.size()}};
}

/// What a peer's MemHandle::pack has become here.
struct RemoteKey {
  virtual ~RemoteKey() = default;
  Range range;  ///< In the peer's addresses.
};

/// The peer's end of an operation. The key is null for memory of this process.
struct Remote {
  RemoteKey* key = nullptr;
  uint64_t address = 0;
};

/// Counts operations that are under way. It must stay in place until done() has returned true.
class Completion {
 public:
  class Waiter {
   public:
    virtual void wake() = 0;

   protected:
    ~Waiter() = default;
  };

  explicit Completion(Waiter* waiter = nullptr) : waiter_{waiter} {}
  Completion(const Completion&) = delete;
  Completion& operator=(const Completion&) = delete;

  /// If it throws, an operation has failed, and all are over.
  bool done() const {
    if (pending_ > 0 || !event.passed()) return false;
    if (error_) throw Error{*error_};
    return true;
  }
  /// True if the waiter will be woken, and need not poll.
  bool will_wake() const { return pending_ > 0; }

  // For transports.
  void add() { ++pending_; }
  void complete() {
    if (--pending_ == 0 && waiter_ != nullptr) waiter_->wake();
  }
  void fail(const Error& error) {
    if (!error_) error_ = error;
    complete();
  }
  Event event;  ///< Of a copy that a GPU makes.

 private:
  Waiter* waiter_;
  uint32_t pending_ = 0;
  std::optional<Error> error_;
};

/// Names a put to its target, which awaits it. Unique among those in flight between two ranks.
using SignalId = uint32_t;
inline constexpr unsigned kSignalBits = 29;

/// A word that the target polls, in memory that is registered as MemParams::ordered.
struct SignalWord {
  Local value;  ///< May be empty.
  Remote target;
};

/// On eight aligned bytes.
struct AtomicOp {
  enum Kind : uint8_t { fetch_add, compare_swap } kind;
  uint64_t operand;
  uint64_t compare;
  uint64_t* result;  ///< Gets the earlier value.
};

struct Caps {
  bool am_zcopy = false;  ///< The payload of an active message may be registered GPU memory.
  bool get = false;
  size_t min_get = 0;  ///< Into GPU memory.
  bool atomics = false;
  bool packs = false;      ///< A Local may be strided.
  bool two_sided = false;  ///< There are no keys: a put goes where await_signal says.
  bool early_put = false;  ///< Two-sided, and a put may start before its await_signal.
};

/// One peer over one transport. An operation that fails with GPUWIRE_ERR_UNSUPPORTED, at once or
/// in its completion, has moved no bytes that matter, and another transport may work.
class Endpoint {
 public:
  virtual ~Endpoint() = default;

  /// The longest packet of am(), without a payload that has a handle.
  virtual size_t max_am() const { return 0; }
  /// Sends one packet. The header is copied at once, and so is a payload without a handle.
  /// False means "try again". Once `completion` is done, the packet needs no more calls here.
  virtual bool am(Bytes /*header*/, const Local& /*payload*/, Completion* /*completion*/) {
    return false;
  }
  /// True if a message from this GPU can leave without a word from the peer: by am() with
  /// Caps::am_zcopy, or by put() with Caps::early_put. If not, it may start to connect.
  virtual bool is_connected(Gpu* /*gpu*/) { return false; }
  /// True while a connection that has been started still needs active messages.
  virtual bool is_connecting() { return false; }

  /// The completion frees the source. With a signal, the target learns when the bytes are in place.
  virtual void put(const Local& from, const Remote& to, Completion& completion,
                   std::optional<SignalId> signal) = 0;
  /// Unless Caps::two_sided: puts the bytes, if any, and then the word, with no CPU at the target.
  /// The word also follows the earlier calls of this with the same handles and keys.
  virtual void put_signal(const Local& from, const Remote& to, const SignalWord& word,
                          Completion& completion);
  /// At the target of a put: completes once the bytes with this signal are in `to`.
  virtual void await_signal(const Local& to, SignalId signal, Completion& completion) = 0;
  /// Gives up waiting for a put that will not start. The completion must still be awaited.
  virtual void cancel(SignalId signal, Completion& completion) = 0;
  virtual void get(const Local& to, const Remote& from, Completion& completion);
  virtual void atomic(const AtomicOp& op, const Remote& target, Completion& completion);
  /// Completes once the earlier puts without a signal are in the target's memory.
  virtual void flush(Completion& completion);
  /// Null unless loads and stores reach the memory: those of `gpu`, or of the CPU without one.
  virtual std::byte* map(const Remote& /*remote*/, Gpu* /*gpu*/) { return nullptr; }

  /// The peer is gone: ends all that is under way with this error.
  virtual void abort(const Error& /*error*/) {}
};

class Transport {
 public:
  explicit Transport(const Caps& caps, MemoryDomain* domain = nullptr)
      : caps_{caps}, domain_{domain} {}
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  const Caps& caps() const { return caps_; }
  /// Null if it registers nothing.
  MemoryDomain* domain() const { return domain_; }
  /// Whether a Local in such memory needs a handle. Memory that a peer reaches by key always does.
  virtual bool needs_handle(gpuwire_memory /*kind*/) const { return false; }

  /// Made on first use. It lasts as long as the transport.
  virtual Endpoint& endpoint(int peer) = 0;
  virtual std::unique_ptr<RemoteKey> unpack(Bytes packed);
  /// With Caps::am_zcopy: has the network card copy within this process. Both ends need a handle.
  virtual void loopback_write(const Local& from, const Local& to, Completion& completion);

  virtual void progress(Clock::time_point /*now*/) {}
  /// Starts the operations that have been held back to go together.
  virtual void submit() {}
  /// True once it would notice the loss of some peer.
  virtual bool watches_peers() const { return false; }
  /// Ends what is under way, and lets go of the peers. No operation follows.
  virtual void disconnect() {}

  /// Called once for each peer that cannot be reached any more.
  std::function<void(int peer, const Error& why)> on_lost;

 private:
  Caps caps_;
  MemoryDomain* domain_;
};

/// The endpoints of a transport, by peer.
template <class T>
class Endpoints {
 public:
  template <class Owner>
  T& of(int peer, Owner& owner) {
    std::unique_ptr<T>& endpoint = all_[peer];
    if (!endpoint) endpoint = std::make_unique<T>(owner, peer);
    return *endpoint;
  }

  bool empty() const { return all_.empty(); }
  auto begin() const { return all_.begin(); }
  auto end() const { return all_.end(); }

 private:
  std::map<int, std::unique_ptr<T>> all_;
};

}  // namespace gw
