// A copy that waits for words in host memory, and sets them when it is done. All of it is queued
// up front, so that only a plain store, from a peer's GPU or from a CPU, is needed to release it.
#pragma once

#include "device/kernels/strided.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not available in device code.
namespace gw::kernel {

inline constexpr unsigned kMostSemaphores = 26;

struct Semaphore {
  uint32_t* word;
  uint32_t value;  ///< Ready once the word has reached this; with `by_bits`, once it has this bit.
  uint32_t next;   ///< Stored in the word after the copy.
  bool by_bits;
};

GW_DEVICE bool is_ready(const Semaphore& semaphore, uint32_t word) {
  return semaphore.by_bits ? (word & semaphore.value) != 0
                           : static_cast<int32_t>(word - semaphore.value) >= 0;
}

/// What a sender says about the bytes in a slot.
struct SlotHeader {
  uint32_t message;  ///< Stands for the size of the whole message.
  uint32_t length;
};

/// In GPU memory, and zero between kernels.
struct GridState {
  uint32_t finished_blocks;
  uint32_t semaphores_ready;
};

struct PlanCopy {
  GridState* grid;
  const StridedSegment* table;  ///< Null if there is at most one segment, which is then `only`.
  uint32_t segment_count;
  uint32_t tiles;
  uint32_t semaphore_count;
  bool fills;             ///< Writes the slots; otherwise it empties them.
  bool spins;             ///< Otherwise the stream has waited for the semaphores.
  bool keeps_semaphores;  ///< Only waits and checks.
  SlotHeader* header;  ///< Written by the end that fills, and compared by the other. May be null.
  SlotHeader expected;
  uint32_t* mismatch;  ///< Set to `culprit` if the header differs.
  uint32_t culprit;
  StridedSegment only;
  Semaphore semaphores[kMostSemaphores];
};

/// Each block takes every `blocks`-th tile.
GW_DEVICE void work(const PlanCopy& op, const StridedSegment* table, Thread thread,
                    unsigned blocks) {
  for (unsigned tile = thread.block; tile < op.tiles; tile += blocks) {
    unsigned low = 0;
    for (unsigned high = op.segment_count - 1; low < high;) {
      const unsigned middle = (low + high + 1) / 2;
      if (table[middle].first_block <= tile) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    work(table[low], {tile, thread.index, thread.count});
  }
}

/// For one thread, once the semaphores are ready.
GW_DEVICE void handle_header(const PlanCopy& op) {
  if (op.header == nullptr) return;
  if (op.fills) {
    *op.header = op.expected;
  } else if (static_cast<volatile SlotHeader*>(op.header)->message != op.expected.message) {
    // The CPU polls this word.
#ifdef __CUDACC__
    *static_cast<volatile uint32_t*>(op.mismatch) = op.culprit;
#else
    __atomic_store_n(op.mismatch, op.culprit, __ATOMIC_RELAXED);
#endif
  }
}

}  // namespace gw::kernel
// NOLINTEND(modernize-avoid-c-arrays)
