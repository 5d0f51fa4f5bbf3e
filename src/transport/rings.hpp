#pragma once

#include <atomic>
#include <optional>
#include <span>
#include <vector>

#include "base/mpi.hpp"
#include "base/posix.hpp"

namespace gw {

/// Bytes from one process to another, in shared memory that starts out zeroed.
class Ring {
 public:
  static constexpr size_t kCapacity = 32 * KiB;

  /// How much the writer may write, if it wants to write `wanted` bytes.
  size_t room(size_t wanted);
  void write(std::span<const std::byte> bytes);
  /// Takes all that has been written. `into` must hold kCapacity bytes.
  size_t read(std::byte* into);

 private:
  // Each is on a cache line of its own, so that polling disturbs neither end.
  alignas(128) std::atomic<uint64_t> published_;
  alignas(128) std::atomic<uint64_t> consumed_;
  alignas(128) uint64_t written_;
  uint64_t known_consumed_;
  alignas(128) std::array<std::byte, kCapacity> bytes_;
};

/// The ranks of this node, with a ring from each to each. A hop takes a fraction of the time of
/// an MPI message, and two hops lie on the path of every message within a node.
class NodeRings {
 public:
  /// Collective. If some rank cannot share memory, there are no rings.
  NodeRings(const Communicator& comm, bool wanted);

  /// Sorted.
  const std::vector<int>& ranks() const { return ranks_; }
  size_t local_rank() const { return own_; }
  /// Null if there is none.
  Ring* to(int rank) const;
  /// In the order of ranks(); empty if there are none.
  std::span<Ring> inbound() const;

 private:
  Ring* all() const { return reinterpret_cast<Ring*>(memory_.get()); }

  std::vector<int> ranks_;
  size_t own_ = 0;
  Owned memory_;
};

}  // namespace gw
