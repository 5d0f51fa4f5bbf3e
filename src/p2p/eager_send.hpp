// The sending ends of small messages, which finish without their receiver.
#pragma once

#include "p2p/protocol.hpp"

namespace gw {

/// Copies the bytes into a lease if need be, and hands them over in one go.
class SmallSend : public Protocol {
 public:
  Step advance(Clock::time_point now) final;
  const char* state_name() const final;
  bool sent() const { return sent_; }
  /// If `mapping` is not empty, the CPU fills the lease through it.
  void read_through(MemRef mapping) { mapping_ = std::move(mapping); }

 protected:
  /// Without a `pool`, the bytes go from where they are.
  SmallSend(const Context& context, std::optional<PoolUse> pool, Lease lease = {})
      : Protocol{context}, completion_{&context.transfer}, lease_{std::move(lease)}, pool_{pool} {}

  /// False if there is no room yet.
  virtual bool transmit(Clock::time_point now) = 0;
  /// Once they are in host memory.
  Bytes bytes() const { return {lease_ ? lease_.data() : buffer_.range.data, buffer_.range.size}; }

  Completion completion_;
  Lease lease_;

 private:
  Event fill_lease();

  std::optional<PoolUse> pool_;
  MemRef mapping_;
  std::optional<Event> staged_;
  bool sent_ = false;
};

/// One trip and no copy: the network card gathers a header and the GPU's bytes into the peer's
/// receive ring. Memory that it cannot read is packed into a GPU slab first.
class ZcopySend final : public SmallSend {
 public:
  ZcopySend(const Context& context, const PreparedSide& own, const PayloadHeader& header);

 private:
  bool transmit(Clock::time_point now) override;

  const PreparedSide& own_;
  const PayloadHeader& header_;
};

/// The bytes follow their envelope as an active message, from host memory.
class BcopySend final : public SmallSend {
 public:
  BcopySend(const Context& context, const PayloadHeader& header);

 private:
  bool transmit(Clock::time_point now) override;

  const PayloadHeader& header_;
};

/// The bytes are the MPI message itself, and there is no envelope.
class PlainSend final : public SmallSend {
 public:
  /// A buffer that is not contiguous host memory needs the lease.
  PlainSend(const Context& context, const Address& to, Lease lease);

 private:
  bool transmit(Clock::time_point now) override;

  Address to_;
};

}  // namespace gw
