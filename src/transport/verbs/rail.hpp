#pragma once

#include "transport/verbs/port.hpp"

namespace gw {

/// One port in use, with the queues that all its connections share.
class Rail {
 public:
  /// Work requests in flight on the rail. The completion queue has room for these and for every
  /// posted receive, so it cannot overflow even if all are flushed at once.
  static constexpr size_t kSends = 1024;
  static constexpr size_t kReceives = 1024;

  explicit Rail(Port port);

  const Port& port() const { return port_; }
  ibv_pd* domain() const { return domain_.get(); }
  ibv_cq* completions() const { return completions_.get(); }
  ibv_srq* receives() const { return receives_.get(); }

  /// GPU memory goes through dma-buf, or else nvidia-peermem.
  VerbsOwner<ibv_mr> register_range(const Exposure& exposure) const;
  /// Receives carry no data: they only let the immediate value of a write arrive.
  void post_receives(size_t count);

  size_t free_sends = kSends;

 private:
  VerbsOwner<ibv_mr> register_gpu_range(const Exposure& exposure) const;

  Port port_;
  VerbsOwner<ibv_pd> domain_;
  VerbsOwner<ibv_cq> completions_;
  VerbsOwner<ibv_srq> receives_;
};

/// What the other end needs in order to connect.
struct QueueAddress {
  ibv_gid gid;
  uint32_t number;
  uint16_t lid;
  uint8_t mtu;
  bool roce;
};

class QueuePair {
 public:
  static constexpr size_t kDepth = 64;

  explicit QueuePair(const Rail& rail);

  ibv_qp* get() const { return queue_.get(); }
  QueueAddress address() const;
  /// After this the queue pair receives. It may send once the other end has done the same.
  void connect(const QueueAddress& remote, size_t timeout_seconds);

 private:
  const Port& port_;
  VerbsOwner<ibv_qp> queue_;
};

/// The status in words, with the likely cure.
std::string explain(ibv_wc_status status, const Port& port);

}  // namespace gw
