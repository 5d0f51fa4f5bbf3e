// The arguments of the kernels that run on the program's streams. Compiles for host and GPU.
//
// All the work of a transfer is queued up front, so that only a plain store, from a peer's GPU, an
// HCA or a CPU, is needed to release it. A stream can wait only for host memory, because after a
// failure the CPU must release it with no CUDA call. A kernel that spins watches Status::failed.
#pragma once

#include <gpuwire/detail/channel.hpp>

#include "device/kernels/reduce.hpp"
#include "device/kernels/strided.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not available in device code.
namespace gw::kernel {

namespace abi = gpuwire::detail;

/// Blocks that spin must leave room for the kernel that they wait for, if it shares the GPU.
inline constexpr uint32_t kMostSpinning = 128;

/// Ready once the word has reached the value, or with `by_bits` once it has one of its bits.
struct Condition {
  const uint32_t* word;
  uint32_t value;
  bool by_bits;
};

GW_DEVICE bool is_ready(const Condition& condition, uint32_t word) {
  return condition.by_bits ? (word & condition.value) != 0
                           : abi::has_reached(word, condition.value);
}

/// In GPU memory, and zero between kernels.
struct GridState {
  uint32_t finished_blocks;
  uint32_t ready;
};

// A queue's slots are used in turn, with words as those of a channel's packets.

inline constexpr unsigned kQueueSlots = abi::kPacketSlots;

/// Lies just before the bytes in a slot, and travels with them.
struct alignas(16) SlotHeader {
  uint32_t message;  ///< Stands for the size of the whole message.
  uint32_t length;
};

/// In GPU memory, for one peer and direction.
struct RingState {
  uint64_t finished;  ///< Uses since the first capture.
  uint64_t replayed;  ///< Those of them that graphs have made.
  GridState grids[kQueueSlots];
};

/// How a kernel finds its use of the slots. The CPU does not know how often a graph has run.
enum class Numbering : uint8_t {
  fixed,          ///< Nothing has been captured, so `use` is right.
  after_replays,  ///< `use` leaves out what graphs have made.
  captured,       ///< `use` is the count at the first capture.
};

/// Fills or empties one slot of a queue.
struct SlotCopy {
  RingState* state;
  const uint32_t* words;
  uint32_t* posts;  ///< The words of the other end, which may be the same.
  std::byte* slots;
  uint64_t stride;
  std::byte* own;
  uint64_t use;
  SlotHeader header;
  abi::Status* status;
  uint32_t* waiting;
  uint32_t peer;
  Numbering numbering;
  bool fills;
  bool spins;   ///< Otherwise the stream has waited.
  bool copies;  ///< Otherwise it only waits and sees to the header, and a copy engine follows.
  bool words_on_gpu;
  bool same_gpu;
  bool tells_length;  ///< To the proxy, in the word after the slot's own.
};

GW_DEVICE uint64_t use_of(const SlotCopy& op) {
  if (op.numbering == Numbering::fixed) return op.use;
  const volatile RingState* state = op.state;
  return op.use + (op.numbering == Numbering::captured ? state->finished : state->replayed);
}

GW_DEVICE Condition condition_of(const SlotCopy& op, uint64_t use) {
  return {op.words + use % kQueueSlots * abi::kWordsPerSlot,
          abi::free_value(use) + (op.fills ? 0 : 1), false};
}

GW_DEVICE std::byte* slot_of(const SlotCopy& op, uint64_t use) {
  return op.slots + use % kQueueSlots * op.stride;
}

GW_DEVICE Segment segment_of(const SlotCopy& op, std::byte* slot) {
  return {op.fills ? slot : op.own, op.fills ? op.own : slot, op.copies ? op.header.length : 0, 0};
}

/// For one thread, once the slot is ready.
template <class Group>
GW_DEVICE void handle_header(const SlotCopy& op, std::byte* slot, uint64_t use) {
  SlotHeader* header = reinterpret_cast<SlotHeader*>(slot) - 1;
  if (op.fills) {
    *header = op.header;
    if (op.tells_length) abi::word_of(op.posts, use)[1] = op.header.length;
  } else if (header->message != op.header.message) {
    Group::store(&op.status->mismatch, op.peer + 1);
  }
}

/// For one thread, after the whole copy.
GW_DEVICE void count_use(const SlotCopy& op) {
  if (op.numbering != Numbering::fixed) ++op.state->finished;
  if (op.numbering == Numbering::captured) ++op.state->replayed;
}

// A plan has one word for each peer and direction, with a byte for each of its one or two slots.
// Steps take the slots in turn, so the next slot is ready as soon as any is. A stream can thus wait
// for the same bits in every step, which a graph needs.

inline constexpr uint32_t kFree = 1;
inline constexpr uint32_t kFull = 2;
inline constexpr uint32_t kBothSlots = 0x101;
inline constexpr unsigned kMostPlanPeers = 26;

/// With one slot, the word also counts the steps, since the proxy may not see every change.
GW_DEVICE uint32_t lone_slot_value(uint32_t state, uint64_t step) {
  return state | static_cast<uint32_t>(step + 1) << 16;
}

struct PlanState {
  GridState grid;
  uint32_t steps;
};

/// Gathers a plan's pieces into the slots of some peers, or scatters them.
struct PlanCopy {
  struct Peer {
    uint32_t* word;
    uint32_t* waiting;
  };

  PlanState* state;
  const StridedSegment* table;  ///< The segments for even steps, and then those for odd ones.
  const abi::Status* status;
  uint32_t segment_count;
  uint32_t tiles;
  uint32_t peer_count;
  uint32_t lone_slots;  ///< A bit for each peer that has only one.
  bool fills;
  bool spins;  ///< Otherwise the stream has waited.
  Peer peers[kMostPlanPeers];
};

GW_DEVICE Condition condition_of(const PlanCopy& op, uint32_t peer) {
  return {op.peers[peer].word, kBothSlots * (op.fills ? kFree : kFull), true};
}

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

/// For one thread, after the whole copy.
template <class Group>
GW_DEVICE void post(const PlanCopy& op, uint32_t step) {
  const uint32_t state = op.fills ? kFull : kFree;
  for (uint32_t i = 0; i < op.peer_count; ++i) {
    if ((op.lone_slots >> i & 1) != 0) {
      Group::store(op.peers[i].word, lone_slot_value(state, step));
    } else {
      Group::store(reinterpret_cast<uint8_t*>(op.peers[i].word) + step % 2,
                   static_cast<uint8_t>(state));
    }
  }
}

/// A put or a wait of a channel. Several blocks share a put to a mapped peer.
struct ChannelOp {
  gpuwire_device_channel channel;
  abi::Packet put;
  uint64_t signals;  ///< To wait for. If 0, it puts.
};

/// At the start of the memory that a reducer shares with the ranks of its node.
struct AllreduceState {
  uint32_t calls;
  uint32_t turn;  ///< The calls outside graphs that are over.
  uint32_t finished_blocks;
  /// For even and odd calls, each block and each rank: the call's number, and its `message`.
  uint64_t flags[2][kMostSpinning][kMostSources];
};

/// Each block copies its part of the input to a slot, tells the same block of the other ranks, and
/// combines their slots. Calls take two slots in turn: a rank that has told of a call has ended the
/// one before, so no slot is written while it is read.
struct Allreduce {
  Reduce publish[2];
  Reduce combine[2];
  AllreduceState* states[kMostSources];
  uint32_t* waiting[kMostSources];
  uint32_t ranks[kMostSources];
  abi::Status* status;
  uint32_t count;
  uint32_t own;  ///< This rank's place.
  uint32_t message;
  uint32_t turn;
  bool has_turn;
  bool ends_turn;
  bool same_gpu;
};

GW_DEVICE uint64_t flag_of(const Allreduce& op, uint32_t call) {
  return uint64_t{call + 1} << 32 | op.message;
}

}  // namespace gw::kernel
// NOLINTEND(modernize-avoid-c-arrays)
