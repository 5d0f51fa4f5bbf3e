#pragma once

#include "base/mpi_requests.hpp"
#include "p2p/dispatcher.hpp"
#include "p2p/probed.hpp"
#include "p2p/recv.hpp"
#include "p2p/send.hpp"

namespace gw {

enum class SendMode : uint8_t { blocking, nonblocking, synchronous };

/// The line of a stall report for a receive of `size` bytes.
std::string unmatched_text(const Address& from, size_t size);

/// Tagged messages on any communicator: the MPI matches them, and the protocols move the bytes.
/// The library uses it on a private communicator, and the plugin on the program's own.
class Matcher final : private Worker::Client {
 public:
  Matcher(Dispatcher& dispatcher, uint64_t magic);

  Worker& worker() const { return dispatcher_.worker(); }
  ProbedMessages& probed() { return probed_; }
  uint64_t magic() const { return magic_; }

  /// `to` must be valid, and lead to `peer`. After a non-blocking
  /// send, call keep_order() before the program can send again.
  Pooled<Send> send(const Buffer& buffer, Peer& peer, const Address& to, SendMode mode);
  /// Waits, without the lock, until no later message can overtake this one.
  void keep_order(const Send& send);

  /// Has the peer expect envelopes from now on. Only the first call for it sends anything.
  void announce_envelopes(Peer& peer);
  bool envelopes_announced() const { return envelopes_announced_; }

  /// Starts the transfer for an envelope that has matched. `rank` and `tag` are its status's.
  Pooled<Recv> receive(const Buffer& buffer, const Envelope& envelope, int rank, int tag);

  /// Ends the receives on `comm`, or on any if it is null, that have not matched. False if there
  /// was none.
  bool cancel_receives(MPI_Comm comm, const Error& why);
  /// Why no message will come from there any more, if that is so.
  const Error* departure_of(const Address& from, Clock::time_point now) const;

  /// The worker's rank for a rank of a communicator. By default they are the same.
  std::function<std::optional<int>(MPI_Comm comm, int rank)> peer_of;

 private:
  friend class PostedRecv;

  void progress(Clock::time_point now) override;
  bool busy() const override { return posted_.size() > 0; }
  size_t expected_copies() const override;
  void describe(std::vector<std::string>& lines) const override;

  Dispatcher& dispatcher_;
  uint64_t magic_;
  ProbedMessages probed_;
  MpiRequests posted_;

  bool envelopes_announced_ = false;
  size_t posted_on_gpu_ = 0;
  size_t most_on_gpu_ = 0;  ///< Since there was last none.
  PeriodicTimer departure_check_{std::chrono::milliseconds{50}};
};

}  // namespace gw
