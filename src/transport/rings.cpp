#include "transport/rings.hpp"

#include <algorithm>
#include <cstring>

#include "base/log.hpp"

namespace gw {

size_t Ring::room(size_t wanted) {
  if (written_ + wanted > known_consumed_ + kCapacity) {
    known_consumed_ = consumed_.load(std::memory_order_acquire);
  }
  return known_consumed_ + kCapacity - written_;
}

void Ring::write(std::span<const std::byte> bytes) {
  const size_t start = written_ % kCapacity;
  const size_t first = std::min(bytes.size(), kCapacity - start);
  std::memcpy(bytes_.data() + start, bytes.data(), first);
  std::memcpy(bytes_.data(), bytes.data() + first, bytes.size() - first);
  written_ += bytes.size();
  published_.store(written_, std::memory_order_release);
  __builtin_prefetch(bytes_.data() + (written_ + 64) % kCapacity, 1);  // For the next write.
}

size_t Ring::read(std::byte* into) {
  const uint64_t consumed = consumed_.load(std::memory_order_relaxed);
  const size_t start = consumed % kCapacity;
  __builtin_prefetch(bytes_.data() + start);  // So that both cache misses are paid at once.
  const size_t size = published_.load(std::memory_order_acquire) - consumed;
  if (size == 0) return 0;
  const size_t first = std::min(size, kCapacity - start);
  std::memcpy(into, bytes_.data() + start, first);
  std::memcpy(into + first, bytes_.data(), size - first);
  consumed_.store(consumed + size, std::memory_order_release);
  return size;
}

NodeRings::NodeRings(const Communicator& comm, bool wanted) {
  const Communicator node = Communicator::node_of(comm.get());
  own_ = node.rank();
  ranks_.resize(node.size());
  const int rank = comm.rank();
  GW_MPI(Allgather, &rank, 1, MPI_INT, ranks_.data(), 1, MPI_INT, node.get());
  if (!wanted) return;

  std::optional<SharedSegment> segment;
  SegmentName name{};
  const auto error = error_of([&] {
    node.together([&] {
      if (own_ == 0) name = segment.emplace(ranks_.size() * ranks_.size() * sizeof(Ring)).name();
    });
    GW_MPI(Bcast, &name, sizeof name, MPI_BYTE, 0, node.get());
    node.together([&] { memory_ = SharedSegment::attach(name); });
  });
  if (!error) return;
  memory_.reset();
  warn_once("rings", cat("control messages within the node take the MPI: ", error->what()));
}

Ring* NodeRings::to(int rank) const {
  const auto found = std::lower_bound(ranks_.begin(), ranks_.end(), rank);
  if (!memory_ || found == ranks_.end() || *found != rank) return nullptr;
  return all() + (found - ranks_.begin()) * ranks_.size() + own_;
}

std::span<Ring> NodeRings::inbound() const {
  if (!memory_) return {};
  return {all() + own_ * ranks_.size(), ranks_.size()};
}

}  // namespace gw
