// Receives into host memory. Each is a receive of the MPI's own, on the program's buffer and
// datatype, and the plugin only looks at what has come: the data, or an envelope.
#pragma once

#include "p2p/matcher.hpp"
#include "p2p/recv.hpp"
#include "plugin/host_buffer.hpp"

namespace gw::plugin {

class HostReceives;

/// Needs the lock, except where noted.
class HostRecv final : public Request, public ListNode<HostRecv>, private MpiOperation {
 public:
  /// Needs no lock.
  HostRecv(HostReceives& all, HostBuffer buffer, const Address& from);
  ~HostRecv() override;

  /// As MPI_Recv, which waits inside the MPI. Call it without the lock, and then wait for this.
  void receive_in_mpi();
  /// As MPI_Irecv.
  void post();
  /// As MPI_Imrecv.
  void accept(Probed probed);
  /// As MPI_Recv_init. The handle is the caller's.
  MPI_Request make_persistent();
  /// As MPI_Start.
  void start(MPI_Request persistent);
  void cancel() override;

  /// The MPI's request, if there is one.
  MPI_Request handle() const { return request_; }
  /// The program gets handle(), so test() leaves it as it is. It is then for the caller to have
  /// the MPI complete it, through complete() or before on_completed().
  void expose() { exposed_ = true; }
  bool exposed() const { return exposed_; }
  /// Once it is done. Returns what is left of the handle.
  MPI_Request complete();
  /// True if the MPI's status and code are all that there is to tell.
  bool on_completed(const MPI_Status& status, bool failed);
  /// As MPI_Request_free, for an unfinished receive that is exposed.
  void free();

 private:
  friend class HostReceives;

  /// Calls receive(pointer, count, type) with the place where the message is to land.
  int land(const auto& receive);
  bool accept_probed();
  void watch();

  bool may_test() const;
  void look();
  void look_for_envelope();
  void withdraw(const Error& why);
  void on_complete(const MPI_Status& status, int code) override;
  void on_arrival(const MPI_Status& status, bool failed);
  void on_short_message(const HostBuffer::Head& message, bool failed);
  bool try_finish() override;

  HostReceives& all_;
  HostBuffer buffer_;
  Address from_;
  MPI_Request request_ = MPI_REQUEST_NULL;
  bool exposed_ = false;
  bool persistent_ = false;
  bool arrived_ = false;
  bool cancelling_ = false;
  /// What an envelope would overwrite. A short receive lands here.
  HostBuffer::Head head_{};
  Pooled<Recv> recv_;
};

/// Finds the envelopes in receives that the program is not testing, since their senders may wait.
/// It looks at none until some rank has announced envelopes.
class HostReceives final : private Worker::Client {
 public:
  explicit HostReceives(Matcher& matcher);

  /// False until an envelope has come to a receive into host memory.
  bool envelopes_seen() const { return envelopes_seen_; }
  /// Needs no lock.
  bool any_freed() const { return any_freed_.load(std::memory_order_relaxed); }
  /// Finishes every freed receive that the MPI has completed.
  void test_freed();
  /// Takes the envelopes that have come, and no later ones.
  void close();

 private:
  friend class HostRecv;

  void progress(Clock::time_point now) override;
  bool busy() const override;
  size_t expected_copies() const override { return 0; }
  void describe(std::vector<std::string>& lines) const override;
  void look_at_next(size_t count);

  Matcher& matcher_;
  /// Oldest first: those that this round has looked at, and those that it has not.
  List<HostRecv> seen_;
  List<HostRecv> unseen_;
  MpiRequests freed_;
  std::atomic<bool> any_freed_{false};
  bool envelopes_seen_ = false;
  bool closed_ = false;
  PeriodicTimer first_envelope_check_{std::chrono::milliseconds{2}};
  PeriodicTimer departure_check_{std::chrono::milliseconds{50}};
};

}  // namespace gw::plugin
