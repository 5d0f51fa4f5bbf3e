#pragma once

#include <deque>
#include <memory_resource>

#include "transport/verbs/rail.hpp"

namespace gw {

/// One RDMA write.
struct Write {
  Piece* piece = nullptr;  ///< Null for a probe, which has no bytes.
  ibv_sge source{};
  uint64_t target = 0;
  uint32_t rkey = 0;
  std::optional<uint32_t> immediate{};
};

/// A queue pair to one rail of one peer. It holds writes back until there is room for them.
class Connection {
 public:
  Connection(Rail& rail, std::pmr::memory_resource* memory)
      : rail_{rail}, queue_{std::in_place, rail}, writes_{memory} {}
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() { rail_.free_sends += posted_; }

  const Rail& rail() const { return rail_; }
  QueuePair& queue() { return *queue_; }
  /// The other end is ready to receive.
  void open() { open_ = true; }

  void add(const Write& write);
  /// Posts all that fits, in one call. False if something is left.
  bool post(uint64_t tag);
  /// The oldest write has completed.
  void complete();
  /// Adds a probe if nothing has completed since the last call. A dead link then shows as a failed
  /// completion, even at an end that only receives.
  bool probe_if_quiet();
  /// Stops the HCA, then fails every write. The connection is of no use afterwards.
  void abort(const Error& error);

 private:
  Rail& rail_;
  std::optional<QueuePair> queue_;
  std::pmr::deque<Write> writes_;
  size_t posted_ = 0;
  bool open_ = false;
  bool quiet_ = false;
};

}  // namespace gw
