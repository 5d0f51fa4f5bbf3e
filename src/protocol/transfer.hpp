#pragma once

#include <memory_resource>
#include <unordered_map>
#include <vector>

#include "memory/pool.hpp"
#include "protocol/planner.hpp"
#include "protocol/wire.hpp"

namespace gw {

class Switchboard;

/// What a transfer works with. The engine owns it all.
struct Services {
  const Settings& settings;
  Counters& counters;
  Control& control;
  Transports& transports;
  Pools& pools;
  RegistrationCache& cache;
  Planner& planner;
  Switchboard& switchboard;
  std::pmr::memory_resource* memory;  ///< Recycles, so that the hot path does not call malloc.
};

struct Outcome {
  std::optional<Error> error;
  size_t size = 0;
  Route route;
};

/// One end of one message, as a state machine. A step never blocks.
/// It may be destroyed once it is done, or once the engine has closed.
class Transfer {
 public:
  struct Name {
    bool sending;
    int peer;
    uint64_t send;
    bool operator==(const Name&) const = default;
  };

  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  virtual ~Transfer() = default;

  bool done() const { return done_; }
  const Outcome& outcome() const { return outcome_; }
  const Name& name() const { return name_; }

 protected:
  Transfer(const Services& services, const Name& name) : services_{services}, name_{name} {}

  /// Returns false when only a message can move the transfer on. May throw.
  virtual bool advance(Clock::time_point now) = 0;
  virtual void on_message(Topic topic, Bytes message) = 0;
  /// Starts to wind down. The first error is the one that is kept.
  virtual void fail(const Error& error) = 0;
  /// True while it may never finish, because the peer has not posted its end.
  virtual bool unmatched() const { return false; }

  /// If the transport cannot register the slab, makes room in the cache and tries again.
  Region* region_of(const Lease& chunk, TransportId transport) const;
  void finish();
  void report_failure(Topic topic) const;
  Error peer_failure(Bytes message) const;

  const Services& services_;
  Outcome outcome_;

 private:
  friend class Switchboard;
  Name name_;
  bool done_ = false;
  bool active_ = false;
};

/// Brings control messages to their transfers, and advances those that have work to do.
class Switchboard {
 public:
  Switchboard(Control& control, std::pmr::memory_resource* memory);

  uint64_t next_number() { return ++last_number_; }
  size_t sends() const { return sends_; }
  bool idle() const { return transfers_.empty(); }
  bool receiving() const { return transfers_.size() > sends_; }

  void add(Transfer& transfer);
  void advance(Clock::time_point now);
  /// Fails the sends to `peer`, or to every peer, that no receive has matched.
  void fail_unmatched_sends(std::optional<int> peer, const Error& error);
  /// Fails a send if no receive has matched it.
  void abandon(Transfer& send, const Error& error);
  void fail_all(int peer, const Error& error);

 private:
  struct Hash {
    size_t operator()(const Transfer::Name& name) const noexcept {
      return 2 * (name.send + size_t{1000003} * name.peer) + (name.sending ? 1 : 0);
    }
  };
  struct EarlyMessage {
    Topic topic;
    std::pmr::vector<std::byte> bytes;
  };

  void on_message(Topic topic, int peer, Bytes message);
  void deliver(Transfer& transfer, Topic topic, Bytes message);
  void wake(Transfer& transfer);
  void remove(Transfer& transfer);

  std::pmr::memory_resource* memory_;
  std::pmr::unordered_map<Transfer::Name, Transfer*, Hash> transfers_;
  /// Payloads and failures whose receive has not been matched yet.
  std::pmr::unordered_map<Transfer::Name, EarlyMessage, Hash> early_;
  std::vector<Transfer*> active_;
  size_t sends_ = 0;
  uint64_t last_number_ = 0;
};

}  // namespace gw
