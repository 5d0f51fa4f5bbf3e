#pragma once

#include "layout/datatype.hpp"
#include "memory/bounce_buffer.hpp"
#include "p2p/matcher.hpp"
#include "p2p/recv.hpp"

namespace gw {

/// A receive into any kind of memory. What the MPI delivers is either the data or an envelope. It
/// lands in the program's buffer if that can take either, and otherwise in a bounce buffer.
class PostedRecv final : public Request, public MpiOperation {
 public:
  /// Where the MPI may put the message.
  struct Landing {
    bool in_place = false;  ///< The buffer is host memory in a row, and holds `largest_plain`.
    size_t largest_plain = 0;
    /// For a private communicator: counts the messages that the MPI has matched. Then plain
    /// messages between host buffers are counted as traffic too.
    uint64_t* matched = nullptr;
    /// For the plugin: the call that a large plain message makes a staged one.
    const char* call = nullptr;
  };

  PostedRecv(Matcher& matcher, const Buffer& buffer, const Landing& landing);
  ~PostedRecv() override;

  void post(const Address& from);
  /// As MPI_Imrecv.
  void accept(Probed probed);

  void cancel() override;
  /// Fails the receive, unless it matches meanwhile.
  void withdraw(const Error& why);
  const Address& from() const { return from_; }
  std::string description() const;

 private:
  /// Calls receive(pointer, count, type) with the place where the message is to land.
  template <class Receiver>
  int land(const Receiver& receive);
  std::byte* bounce();
  void track(MPI_Request request);
  void on_wait();
  void on_complete(const MPI_Status& status, int code) override;
  void on_arrival(const MPI_Status& status, int code);
  void on_message(size_t size);
  bool try_finish() override;

  Matcher& matcher_;
  Buffer buffer_;
  Landing landing_;
  Address from_{MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_NULL};
  bool cancelling_ = false;
  bool staged_ = false;
  bool has_waited_ = false;
  size_t bounce_size_ = 0;
  /// In place: what an envelope would overwrite. Otherwise: the bounce buffer of a short receive.
  std::array<std::byte, 64> head_;
  PooledBytes small_;
  BounceBuffer large_;
  Pooled<Recv> recv_;  ///< Apart, so that many posted receives stay in the CPU's cache.
};

}  // namespace gw
