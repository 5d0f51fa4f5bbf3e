// Slots that carry bytes one way between two ranks, and the words that say which are full.
// device/kernels/stream_ops.hpp gives the meaning of the words.
#pragma once

#include <array>
#include <atomic>

#include "base/units.hpp"
#include "device/kernels/stream_ops.hpp"

namespace gw {

struct alignas(kernel::abi::kWordsPerSlot * sizeof(uint32_t)) SlotWord {
  uint32_t value;
  uint32_t length;
};
using SlotWords = std::array<SlotWord, kernel::kQueueSlots>;

/// A rank's words for one peer, in pinned memory that the peer or its HCA can write.
struct HostWords {
  SlotWords in;
  SlotWords out;
  SlotWords delivered;  ///< For the packets that the proxy has passed on to this rank's kernels.
  uint64_t signals;     ///< Of a channel over RDMA.
  uint32_t waiting;     ///< abi::Waiting.

  // For the proxy.
  alignas(64) std::array<uint64_t, kernel::kQueueSlots> values;  ///< What the HCA writes to a word.
  uint64_t puts_sent;
  uint64_t puts_of_peer;
  uint64_t ignored;  ///< The target of puts that only carry a signal.
};

/// The same in GPU memory.
struct GpuWords {
  SlotWords in;
  SlotWords out;
  kernel::RingState in_state;
  kernel::RingState out_state;
  alignas(128) kernel::abi::ChannelState channel;
  alignas(128) uint64_t signals;
};

enum class SlotUse : uint8_t { queue, plan, packets };

struct SlotRing {
  /// The room before each slot, which ends in its kernel::SlotHeader.
  static constexpr size_t kFront = 128;

  SlotUse use = SlotUse::queue;
  SlotWord* words = nullptr;  ///< This end waits for them.
  SlotWord* posts = nullptr;  ///< It writes these, which differ only if they are on the GPU.
  std::byte* slots = nullptr;
  size_t slot_size = 0;
  size_t slot_count = 0;
  std::atomic<uint64_t> queued{0};  ///< The uses of a queue outside graphs.

  size_t stride() const { return round_up(kFront + slot_size, kFront); }
  size_t offset_of(uint64_t n) const { return n % slot_count * stride(); }
  std::byte* slot(uint64_t n) const { return slots + offset_of(n); }
  bool words_on_gpu() const { return words != posts; }

  // For a CPU that takes the place of a GPU in the n-th use. A plan then has one slot.
  std::atomic_ref<uint32_t> word(uint64_t n) const {
    return std::atomic_ref{words[n % slot_count].value};
  }
  uint32_t full_value(uint64_t n) const {
    return use == SlotUse::plan ? kernel::lone_slot_value(kernel::kFull, n)
                                : kernel::abi::free_value(n) + 1;
  }
  uint32_t emptied_value(uint64_t n) const {
    return use == SlotUse::plan ? kernel::lone_slot_value(kernel::kFree, n)
                                : kernel::abi::free_value(n) + 2;
  }
  bool is_full(uint64_t n) const { return word(n).load() == full_value(n); }
  bool is_emptied(uint64_t n) const { return word(n).load() == emptied_value(n); }
  size_t length(uint64_t n) const {
    return use == SlotUse::plan ? slot_size
                                : std::min<size_t>(words[n % slot_count].length, slot_size);
  }

  /// Releases every stream that waits for a word. The GPU overwrites the words, so call it
  /// repeatedly. True if it has changed any.
  bool force_ready() const {
    if (use == SlotUse::packets || words_on_gpu()) return false;
    const uint32_t value =
        use == SlotUse::plan ? kernel::kFree | kernel::kFull : emptied_value(queued);
    bool changed = false;
    for (size_t i = 0; i < slot_count; ++i) changed = word(i).exchange(value) != value || changed;
    return changed;
  }
};

}  // namespace gw
