// The kernel that stays for a while, and takes orders from host memory. Compiles for host and GPU.
//
// Block 0 polls the ring. It passes a long order on to those other blocks that have started, so it
// never waits for one that the GPU has no room for. To leave, it says so and then looks once more,
// while the CPU writes an order and then looks whether it has left. So one of the two sees the
// other.
//
// The other blocks rely on the GPU starting block 0 first, which CUDA does but does not promise.
#pragma once

#include "device/kernels/reduce.hpp"
#include "device/kernels/strided.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not available in device code.
namespace gw::kernel {

inline constexpr unsigned kResidentBlocks = 8;
inline constexpr unsigned kOrderSlots = 2;
inline constexpr unsigned kOrderDepth = 4;
inline constexpr size_t kOrderTile = kTile / kUnroll * kOrderDepth;

/// It leaves so long after the last order or heartbeat, and at the latest so long after its
/// start: another thread may be waiting for the whole GPU.
inline constexpr uint64_t kIdleNanoseconds = 7'000;
inline constexpr uint64_t kLifeNanoseconds = 1'000'000;

/// A few bytes from the host, which come with their order and so save a read over PCIe.
struct InlineCopy {
  std::byte* to;
  uint32_t size;
  std::byte bytes[128];
};

struct Order {
  enum Kind : uint8_t { none, copy, strided, reduction, inline_copy };

  Kind kind;
  bool leaves_gpu;
  bool is_last;    ///< The kernel leaves after it, and does not say so.
  uint8_t blocks;  ///< That share it.
  uint32_t tiles;
  union {
    Segment segment;
    StridedSegment strided_segment;
    Reduce reduce;
    InlineCopy inlined;
  };
};

/// Each word has four bytes of an order below the order's number, so a reader needs no more than
/// one trip over PCIe to know that it has a whole one.
inline constexpr unsigned kOrderWords = sizeof(Order) / sizeof(uint32_t);
struct alignas(128) OrderSlot {
  uint64_t words[kOrderWords];
};
static_assert(kOrderWords % 2 == 0 && kOrderWords / 2 < 32, "one warp reads a slot and a signal");

static_assert(sizeof(InlineCopy) <= sizeof(Reduce));

GW_DEVICE unsigned words_of(Order::Kind kind) {
  const size_t size = kind == Order::copy      ? sizeof(Segment)
                      : kind == Order::strided ? sizeof(StridedSegment)
                                               : sizeof(Reduce);
  return static_cast<unsigned>((offsetof(Order, segment) + size) / sizeof(uint32_t));
}

struct alignas(128) Signal {
  uint64_t value;
};

/// In host memory.
struct OrderRing {
  OrderSlot slots[kOrderSlots];
  Signal heartbeat;
  Signal left;  ///< The launch that is leaving, or has left.
};

/// In GPU memory, and zero at first.
struct ResidentState {
  OrderSlot shared;  ///< For the other blocks.
  Signal ended;      ///< The launch whose block 0 has left.
  uint32_t served;
  uint32_t helpers[2];  ///< The other blocks that have started, in even and in odd launches.
  uint32_t finished_helpers;
};

struct Resident {
  OrderRing* ring;
  ResidentState* state;
  uint32_t* flag;  ///< Gets the number of each order that is done.
  uint32_t launch;
  /// A copy of the order that has caused the launch. The launch before may have served it.
  uint32_t first_number;
  Order first;
};

GW_DEVICE void work(const Order& order, Thread thread) {
  if (order.kind == Order::reduction) return work(order.reduce, thread, order.blocks);
  if (order.kind == Order::inline_copy) {
    for (unsigned i = thread.index; i < order.inlined.size; i += thread.count)
      order.inlined.to[i] = order.inlined.bytes[i];
    return;
  }
  for (unsigned tile = thread.block; tile < order.tiles; tile += order.blocks) {
    if (order.kind == Order::copy) {
      work<kOrderDepth>(order.segment, {tile, thread.index, thread.count});
    } else {
      work(order.strided_segment, {tile, thread.index, thread.count});
    }
  }
}

}  // namespace gw::kernel
// NOLINTEND(modernize-avoid-c-arrays)
