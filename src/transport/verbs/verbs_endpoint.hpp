#pragma once

#include <list>

#include "transport/verbs/lanes.hpp"

namespace gw {

/// mlx5 has the CPU copy the response to a read of up to 64 bytes, which crashes at a GPU address.
inline constexpr size_t kSmallestRead = 65;

struct UnpackedKey final : RemoteKey {
  std::shared_ptr<PeerKey> key = std::make_shared<PeerKey>();
};

inline VerbsHandle& handle_of(const Local& local) {
  return *static_cast<VerbsHandle*>(local.handle);
}

/// A put or a get is one or more RDMA writes or reads on each of its lanes. The last write on each
/// lane carries the put's signal as its immediate value. A packet is a send.
class VerbsEndpoint final : public Endpoint {
 public:
  /// What the endpoints of a worker have in common.
  struct Shared {
    Wireup& wireup;
    ActiveMessages& am;
    const Settings& settings;
    MemoryPool pool{};
    unsigned first_peers = 0;
  };

  VerbsEndpoint(Shared& shared, int peer);

  size_t max_am() const override { return SendSlots::kSize; }
  bool is_connected(Gpu* gpu) override;
  bool is_connecting() override;
  bool am(Bytes header, const Local& payload, Completion* completion) override;
  void put(const Local& from, const Remote& to, Completion& completion,
           std::optional<SignalId> signal) override;
  void put_signal(const Local& from, const Remote& to, const SignalWord& word,
                  Completion& completion) override;
  void get(const Local& to, const Remote& from, Completion& completion) override;
  void await_signal(const Local& to, SignalId signal, Completion& completion) override;
  void cancel(SignalId signal, Completion& completion) override {
    awaited_.cancel(signal, completion);
  }
  void atomic(const AtomicOp& op, const Remote& target, Completion& completion) override;
  void flush(Completion& completion) override;
  void abort(const Error& error) override;

  // As Wireup::Listener.
  void on_change();
  void on_signal(uint32_t immediate);

  bool repeat(const Work& work);
  void on_link_failure(const Error& why);

  /// After a link has failed, gives the peer up unless another connects in time. False once that
  /// is settled.
  bool check_recovery(Clock::time_point now);

 private:
  struct Operation {
    enum Kind : uint8_t { put, get, atomic, flush } kind;
    Completion* completion;
    Range local{};
    VerbsHandle* handle = nullptr;
    std::shared_ptr<PeerKey> key{};
    uint64_t address = 0;
    std::optional<SignalId> signal{};
    AtomicOp atomic_op{};
    std::optional<Clock::time_point> waits_since{};
    std::optional<SignalWord> word{};
  };

  void start(Operation operation);
  void keep(Operation operation);
  /// False if it must wait. Throws if it has no lane.
  bool try_start(Operation& operation);
  void add_stripes(const Operation& operation, const Lanes& lanes);
  void add_word(const Operation& operation, const Lane& lane);
  void add_atomic(const Operation& operation, const Lane& lane);
  /// The rail for small messages from this GPU; null if none can reach the peer's ring.
  const Rail* rail_to_ring(Gpu* gpu);
  /// An open connection to the peer's receive ring, from this rail or, if it is null, from any.
  Connection* to_ring(const Rail* rail) const;

  Shared& shared_;
  Wireup& wireup_;
  Connections& connections_;
  int peer_;
  AwaitedSignals awaited_;
  std::pmr::list<Operation> waiting_;
  std::optional<Error> failure_;
  std::optional<Error> link_failure_;  ///< The latest.
  std::optional<Clock::time_point> recovery_due_;
  std::optional<uint8_t> ring_rail_;  ///< The peer's.
  Gpu* gpu_ = nullptr;                ///< The latest to send a small message,
  const Rail* rail_ = nullptr;        ///< and its rail.
  Rails asked_;
  unsigned small_messages_ = 0;
  bool wants_ring_ = false;
};

}  // namespace gw
