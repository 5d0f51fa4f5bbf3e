// The loops of the resident kernel. resident.hpp describes it.
#pragma once

#include <cuda/atomic>

#include "device/kernels/resident.hpp"

namespace gw::kernel::resident {

inline constexpr unsigned kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;

using GpuWord = cuda::atomic_ref<uint32_t, cuda::thread_scope_device>;

GW_DEVICE uint64_t nanoseconds() {
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

template <class Word>
GW_DEVICE void store(Word& word, Word value) {
  *static_cast<volatile Word*>(&word) = value;
}

/// One read of a slot and a signal, by a warp. As an acquire, it also has the loads that follow
/// pass the L1 cache, which may hold what the buffers had before.
class Look {
 public:
  GW_DEVICE Look(const OrderSlot& slot, const Signal& signal) {
    const unsigned lane = threadIdx.x;
    const uint64_t* from = lane == kWarp - 1 ? &signal.value : &slot.words[2 * lane];
    if (2 * lane < kOrderWords || lane == kWarp - 1) {
      asm volatile("ld.acquire.sys.v2.u64 {%0, %1}, [%2];"
                   : "=l"(low_), "=l"(high_)
                   : "l"(from)
                   : "memory");
    }
    const uint64_t first = __shfl_sync(kAllLanes, low_, 0);
    const auto kind = static_cast<Order::Kind>(first);
    number = first >> 32;
    signal_value = __shfl_sync(kAllLanes, low_, kWarp - 1);
    is_whole = __all_sync(kAllLanes, 2 * lane >= words_of(kind) ||
                                         (low_ >> 32 == number && high_ >> 32 == number)) &&
               kind != Order::none;
  }

  GW_DEVICE void copy_to(Order& order) const {
    if (2 * threadIdx.x < kOrderWords)
      reinterpret_cast<uint64_t*>(&order)[threadIdx.x] = high_ << 32 | static_cast<uint32_t>(low_);
  }

  uint32_t number;
  uint64_t signal_value;
  bool is_whole;

 private:
  uint64_t low_ = 0;
  uint64_t high_ = 0;
};

/// What the first warp of block 0 keeps between orders.
class Leader {
 public:
  GW_DEVICE explicit Leader(const Resident& op)
      : op_{op}, number_{op.state->served + 1}, end_{nanoseconds() + kLifeNanoseconds} {}

  /// Leaves the kind at `none` if the kernel must end.
  GW_DEVICE void fetch(Order& order) {
    const bool found = looks_left_ > 0 && (take_first(order) || poll(order));
    __syncwarp();
    if (!found && threadIdx.x == 0) order.kind = Order::none;
    if (found && order.blocks > 1) share(order);
  }

  /// After this block's share.
  GW_DEVICE void finish(const Order& order) {
    if (threadIdx.x == 0) {
      const GpuWord finished{op_.state->finished_helpers};
      while (order.blocks > 1 && finished.load(cuda::memory_order_acquire) + 1 != order.blocks) {
      }
      if (order.leaves_gpu) {
        cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_system);
      } else {
        cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_device);
      }
      store(*op_.flag, number_);
      if (order.blocks > 1) finished.store(0, cuda::memory_order_relaxed);
    }
    ++number_;
    if (order.is_last) looks_left_ = 0;
    __syncwarp();
  }

  GW_DEVICE void end() const {
    if (threadIdx.x != 0) return;
    ResidentState& state = *op_.state;
    state.served = number_ - 1;
    state.helpers[(op_.launch + 1) % 2] = 0;
    store(state.shared.words[0], uint64_t{0});
    store(state.ended.value, uint64_t{op_.launch});
  }

 private:
  static constexpr unsigned kStaying = UINT32_MAX;

  GW_DEVICE void share(Order& order) {
    __syncwarp();
    if (threadIdx.x == 0) {
      if (1 + helpers_ < order.blocks)
        helpers_ = GpuWord{op_.state->helpers[op_.launch % 2]}.load(cuda::memory_order_relaxed);
      order.blocks = static_cast<uint8_t>(min(1 + helpers_, uint32_t{order.blocks}));
    }
    __syncwarp();
    if (order.blocks == 1) return;
    __threadfence();
    for (unsigned i = threadIdx.x; i < words_of(order.kind); i += kWarp)
      store(op_.state->shared.words[i],
            uint64_t{number_} << 32 | reinterpret_cast<uint32_t*>(&order)[i]);
  }

  GW_DEVICE bool take_first(Order& order) const {
    if (number_ != op_.first_number) return false;
    if (2 * threadIdx.x < kOrderWords)
      reinterpret_cast<uint64_t*>(&order)[threadIdx.x] =
          reinterpret_cast<const uint64_t*>(&op_.first)[threadIdx.x];
    return true;
  }

  GW_DEVICE bool poll(Order& order) {
    for (uint64_t deadline = nanoseconds() + kIdleNanoseconds;;) {
      const uint64_t now = nanoseconds();
      if (looks_left_ == kStaying && __any_sync(kAllLanes, now > min(deadline, end_))) {
        store(op_.ring->left.value, uint64_t{op_.launch});
        __threadfence_system();
        looks_left_ = kOrderSlots;
      }
      const Look look{op_.ring->slots[number_ % kOrderSlots], op_.ring->heartbeat};
      const bool found = look.is_whole && look.number == number_;
      if (found) look.copy_to(order);
      if (looks_left_ != kStaying) --looks_left_;
      if (found || looks_left_ != kStaying) return found;
      if (look.signal_value != heartbeat_) deadline = now + kIdleNanoseconds;
      heartbeat_ = look.signal_value;
    }
  }

  const Resident& op_;
  uint32_t number_;
  uint64_t end_;
  uint64_t heartbeat_ = 0;
  uint32_t helpers_ = 0;  ///< At least so many have started.
  unsigned looks_left_ = kStaying;
};

/// The same for another block.
class Helper {
 public:
  GW_DEVICE Helper(const Resident& op, bool joins) : op_{op} {
    if (!joins) return;
    if (threadIdx.x == 0) place = 1 + atomicAdd(&op.state->helpers[op.launch % 2], 1);
    place = __shfl_sync(kAllLanes, place, 0);
  }

  GW_DEVICE void fetch(Order& order) {
    for (;;) {
      const Look look{op_.state->shared, op_.state->ended};
      if (look.signal_value == op_.launch) {
        order.kind = Order::none;
        return;
      }
      if (!look.is_whole || look.number == seen_) continue;
      seen_ = look.number;
      look.copy_to(order);
      __syncwarp();
      if (place < order.blocks) return;
      __syncwarp();
    }
  }

  GW_DEVICE void finish() const {
    if (threadIdx.x == 0)
      GpuWord{op_.state->finished_helpers}.fetch_add(1, cuda::memory_order_release);
  }

  unsigned place = 0;

 private:
  const Resident& op_;
  uint64_t seen_ = UINT64_MAX;
};

__shared__ Order current_order;

/// It is a call, because inline it would push the state of the polls out of the registers.
__device__ __noinline__ void work_on_any(unsigned place) {
  work(current_order, {place, threadIdx.x, kThreads});
}

/// A lone warp issues an instruction every few cycles, so the usual order gets the shortest way.
GW_DEVICE void work_on_current(unsigned place) {
  const Segment segment = current_order.segment;
  if (current_order.kind == Order::copy && current_order.tiles == 1 &&
      skew_of(segment.to, segment.from) % sizeof(Wide) == 0) {
    copy_as<Wide, kOrderDepth>(segment.to, segment.from, segment.size, {0, threadIdx.x, kThreads});
  } else {
    work_on_any(place);
  }
}

GW_DEVICE void run(const Resident& op) {
  Order& order = current_order;
  __shared__ unsigned place;
  const bool first_warp = threadIdx.x < kWarp;
  Leader leader{op};
  Helper helper{op, blockIdx.x != 0 && first_warp};
  if (threadIdx.x == 0) place = helper.place;
  for (;;) {
    if (first_warp) blockIdx.x == 0 ? leader.fetch(order) : helper.fetch(order);
    __syncthreads();
    if (order.kind == Order::none) break;
    work_on_current(place);
    __syncthreads();
    if (first_warp) blockIdx.x == 0 ? leader.finish(order) : helper.finish();
  }
  if (blockIdx.x == 0) leader.end();
}

}  // namespace gw::kernel::resident
