// A channel carries bytes one way between two ranks, through a few slots. Each slot has a word in
// host memory that counts its steps: filled, emptied, and so on.
#pragma once

#include <atomic>

#include "base/units.hpp"
#include "device/kernels/plan_copy.hpp"

namespace gw {

struct alignas(64) SlotState {
  uint32_t step;
  kernel::SlotHeader header;
};

enum class StepMode : uint8_t {
  counted,      ///< The word rises for ever, so the uses of a slot may be on any streams.
  alternating,  ///< The word has two values, so the same work can be replayed by a graph.
};

struct SlotRing {
  static constexpr uint32_t kFree = 1;
  static constexpr uint32_t kFull = 2;

  StepMode step_mode = StepMode::counted;
  SlotState* states = nullptr;
  std::byte* slots = nullptr;
  size_t slot_size = 0;
  size_t slot_count = 0;
  std::atomic<uint64_t> uses{0};  ///< Queued on the GPU by this rank.

  SlotState& state(uint64_t use) const { return states[use % slot_count]; }
  std::byte* slot(uint64_t use) const { return slots + use % slot_count * slot_size; }

  /// For the end that fills the slot, or the one that empties it.
  kernel::Semaphore semaphore(uint64_t use, bool fills) const {
    uint32_t* word = &state(use).step;
    if (step_mode == StepMode::alternating)
      return {word, fills ? kFree : kFull, fills ? kFull : kFree, true};
    const auto value = static_cast<uint32_t>(2 * (use / slot_count) + (fills ? 0 : 1));
    return {word, value, value + 1, false};
  }

  /// Releases every wait that has been queued. The GPU overwrites the words, so call it repeatedly.
  /// True if it has changed any.
  bool force_ready() const {
    const uint32_t value =
        step_mode == StepMode::alternating ? kFree | kFull : semaphore(uses, false).next;
    bool changed = false;
    for (size_t i = 0; i < slot_count; ++i)
      changed = std::atomic_ref{states[i].step}.exchange(value) != value || changed;
    return changed;
  }
};

/// For a CPU that takes the place of a GPU.
inline bool is_ready(const kernel::Semaphore& semaphore) {
  return kernel::is_ready(semaphore,
                          std::atomic_ref{*semaphore.word}.load(std::memory_order_acquire));
}

inline void post(const kernel::Semaphore& semaphore) {
  std::atomic_ref{*semaphore.word}.store(semaphore.next, std::memory_order_release);
}

}  // namespace gw
