// The copy kernel's arguments, and the work of one of its threads. Compiles for host and GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define GW_DEVICE __device__ __forceinline__
#define GW_UNROLL _Pragma("unroll")
#else
#define GW_DEVICE inline
#define GW_UNROLL
#endif

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not available in device code.
namespace gw::kernel {

inline constexpr unsigned kThreads = 256;
inline constexpr unsigned kUnroll = 2;
/// The bytes that one block moves.
inline constexpr size_t kTile = size_t{kThreads} * kUnroll * 16;

struct Thread {
  unsigned block;
  unsigned index;
  unsigned count;  ///< Threads in the block.
};

/// The last block to finish stores `value` in `flag`, which is host memory.
struct CompletionFlag {
  uint32_t* finished_blocks;
  uint32_t* flag;
  uint32_t value;
  bool leaves_gpu;  ///< Some store goes to the host or a peer, and needs the slower fence.
};

struct Segment {
  std::byte* to;
  const std::byte* from;
  uint32_t size;
  uint32_t first_block;
};

template <class Item, unsigned Capacity>
struct Batch {
  CompletionFlag completion;
  uint32_t count;
  Item items[Capacity];
};

/// A launch takes longer the larger its arguments are, so a lone message has its own kernel.
using CopyOne = Batch<Segment, 1>;
using CopyMany = Batch<Segment, 128>;

struct alignas(16) Wide {
  uint64_t low;
  uint64_t high;
};

/// The item that a block works on.
template <class Item, unsigned Capacity>
GW_DEVICE const Item& item_of(const Batch<Item, Capacity>& batch, unsigned block) {
  unsigned low = 0;
  for (unsigned step = Capacity / 2; step > 0; step /= 2) {
    if (low + step < batch.count && batch.items[low + step].first_block <= block) low += step;
  }
  return batch.items[low];
}

GW_DEVICE uintptr_t skew_of(const std::byte* to, const std::byte* from) {
  return reinterpret_cast<uintptr_t>(to) ^ reinterpret_cast<uintptr_t>(from);
}

/// Both addresses must be equally far from a multiple of the unit.
template <class Unit, unsigned kDepth>
GW_DEVICE void copy_as(std::byte* to, const std::byte* from, unsigned size, Thread thread) {
  constexpr unsigned kUnit = sizeof(Unit);
  const unsigned gap = (kUnit - reinterpret_cast<uintptr_t>(to) % kUnit) % kUnit;
  const unsigned head = gap < size ? gap : size;
  const unsigned units = (size - head) / kUnit;
  auto* out = reinterpret_cast<Unit*>(to + head);
  const auto* in = reinterpret_cast<const Unit*>(from + head);
  for (unsigned first = thread.index; first < units; first += kDepth * thread.count) {
    Unit held[kDepth]{};  // All loads are in flight before the first store.
    GW_UNROLL
    for (unsigned k = 0; k < kDepth; ++k) {
      if (first + k * thread.count < units) held[k] = in[first + k * thread.count];
    }
    GW_UNROLL
    for (unsigned k = 0; k < kDepth; ++k) {
      if (first + k * thread.count < units) out[first + k * thread.count] = held[k];
    }
  }
  for (unsigned i = thread.index; i < head; i += thread.count) to[i] = from[i];
  for (unsigned i = head + units * kUnit + thread.index; i < size; i += thread.count) {
    to[i] = from[i];
  }
}

template <unsigned kDepth = kUnroll>
GW_DEVICE void work(const Segment& segment, Thread thread) {
  constexpr size_t kOwnTile = kTile / kUnroll * kDepth;
  const size_t offset = (thread.block - segment.first_block) * kOwnTile;
  const size_t left = segment.size - offset;
  const auto size = static_cast<unsigned>(left < kOwnTile ? left : kOwnTile);
  std::byte* to = segment.to + offset;
  const std::byte* from = segment.from + offset;
  const uintptr_t skew = skew_of(to, from);
  if (skew % 16 == 0) {
    copy_as<Wide, kDepth>(to, from, size, thread);
  } else if (skew % 8 == 0) {
    copy_as<uint64_t, kDepth>(to, from, size, thread);
  } else if (skew % 4 == 0) {
    copy_as<uint32_t, kDepth>(to, from, size, thread);
  } else {
    copy_as<uint8_t, kDepth>(to, from, size, thread);
  }
}

}  // namespace gw::kernel
// NOLINTEND(modernize-avoid-c-arrays)
