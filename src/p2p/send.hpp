#pragma once

#include <variant>

#include "p2p/eager_send.hpp"
#include "p2p/put_send.hpp"

namespace gw {

struct SendOptions {
  /// It finishes only once its receive has started.
  bool synchronous = false;
  /// It may be abandoned while its peer lives on, which an early put could not be.
  bool revocable = false;
  /// If it is set, a small message may go there as a plain MPI message.
  const Address* plain = nullptr;
  /// It is no later part of a burst, so the call may wait for its copy from the GPU.
  bool may_wait = false;
};

/// The sending end of a message. It picks a protocol, or waits for the receiver to pick one.
/// Unless it is plain, its owner sends the envelope. Then the owner passes it to Worker::start.
class Send final : public Transfer {
 public:
  /// `rank` and `tag` are those of the status.
  Send(Selector& selector, Worker& worker, const Buffer& buffer, Peer& peer, int rank, int tag,
       const SendOptions& options);

  bool is_plain() const { return std::holds_alternative<PlainSend>(protocols_); }
  /// True while a later message could overtake this plain one.
  bool holds_order() const {
    return is_plain() && !std::get<PlainSend>(protocols_).sent() && !done();
  }
  /// It stays in place.
  Envelope& envelope() { return envelope_; }
  /// For the MPI message that carries the envelope.
  Completion& envelope_sent() { return envelope_sent_; }

  void on_message(AmId id, Bytes message);
  bool unmatched() const override;
  Range range() const override { return buffer_.range; }
  bool on_gpu() const override { return buffer_.gpu != nullptr; }

 private:
  Protocol::Context context() { return {*this, selector_, buffer_}; }
  void start_eager(const SendOptions& options);
  void prepare_rendezvous(const SendOptions& options, bool small);
  void send_payload();
  const PayloadHeader& make_header();
  Step advance_protocol(Clock::time_point now);
  Step advance(Clock::time_point now) override;
  Step await_receiver(Clock::time_point now);
  Step withdraw(Clock::time_point now);
  const char* state_name() const override;

  Selector& selector_;
  Buffer buffer_;
  PreparedSide own_;
  Envelope envelope_{};
  PayloadHeader header_{};
  Completion envelope_sent_{this};
  Address plain_{};
  std::variant<std::monostate, ZcopySend, BcopySend, PlainSend, PutSend, EarlyPutSend> protocols_;
  Protocol* protocol_ = nullptr;
  bool awaits_fin_ = false;
  Event fin_event_;
  bool may_withdraw_ = false;
  bool wants_credit_ = false;
  uint8_t steps_ = 0;
  Clock::time_point deadline_{};
  bool peer_knows_ = false;  ///< Of the failure.
};

}  // namespace gw
