// Entry points of the kernels. The library embeds them and loads them through the driver.
#include <cuda/atomic>

#include <gpuwire/device.cuh>

#include "device/kernels/resident.cuh"
#include "device/kernels/stream_ops.hpp"

namespace gw::kernel {
namespace {

/// True for one thread of the last block to get here. All the grid's stores are then behind it.
__device__ bool is_last(uint32_t* finished_blocks) {
  __syncthreads();
  if (threadIdx.x != 0) return false;
  if (gridDim.x == 1) return true;
  cuda::atomic_ref<uint32_t, cuda::thread_scope_device> finished{*finished_blocks};
  if (finished.fetch_add(1, cuda::memory_order_acq_rel) + 1 != gridDim.x) return false;
  finished.store(0, cuda::memory_order_relaxed);
  return true;
}

/// Tells the CPU that the whole grid's stores are visible, some microseconds before a stream
/// query or an event would.
__device__ void raise(const CompletionFlag& completion) {
  if (!is_last(completion.finished_blocks)) return;
  // The GPU's L2 cache serves every reader of its memory, so there a device-wide fence is enough.
  if (completion.leaves_gpu) {
    cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_system);
  } else if (gridDim.x == 1) {
    cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_device);
  }
  *static_cast<volatile uint32_t*>(completion.flag) = completion.value;
}

using One = gpuwire::device::Thread;
using Block = gpuwire::device::Block;

/// The kernel may have been launched before the one ahead of it on the stream has ended.
__device__ void await_stream() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ void release(bool same_gpu) {
  if (same_gpu) {
    cuda::atomic_thread_fence(cuda::memory_order_acq_rel, cuda::thread_scope_device);
  } else {
    One::fence();
  }
}

__device__ bool await(const Condition& condition, const abi::Status& status, uint32_t* waiting,
                      bool fills) {
  return abi::poll<One>(status, waiting, fills ? abi::kWaitingForRoom : abi::kWaitingForData,
                        [&] { return is_ready(condition, One::load(condition.word)); });
}

/// Reads of one word in host memory are serialized, so block 0 polls and then tells the others.
/// `use` tells this kernel from those that wait for later uses of the slot, on other streams.
/// A failure releases those together, so that one may overwrite what another's blocks wait for.
__device__ void follow_first_block(GridState& grid, uint32_t use, const abi::Status& status) {
  constexpr unsigned kPeriod = 4096;
  const cuda::atomic_ref<uint32_t, cuda::thread_scope_device> ready{grid.ready};
  for (unsigned polls = 1;
       blockIdx.x != 0 && threadIdx.x == 0 && ready.load(cuda::memory_order_acquire) != 2 * use + 1;
       ++polls) {
    if (polls % kPeriod == 0 && One::load(&status.failed) != 0) break;
  }
  __syncthreads();
  if (blockIdx.x == 0 && threadIdx.x == 0 && gridDim.x > 1)
    ready.store(2 * use + 1, cuda::memory_order_release);
}

template <class Arguments>
__device__ void run(const Arguments& batch) {
  work(item_of(batch, blockIdx.x), {blockIdx.x, threadIdx.x, kThreads});
  raise(batch.completion);
}

}  // namespace

#define GW_KERNEL(name, Arguments)                       \
  extern "C" __global__ void __launch_bounds__(kThreads) \
      name(const __grid_constant__ Arguments batch) {    \
    run(batch);                                          \
  }

GW_KERNEL(gpuwire_copy_one, CopyOne)
GW_KERNEL(gpuwire_copy_many, CopyMany)
GW_KERNEL(gpuwire_strided_one, StridedOne)
GW_KERNEL(gpuwire_strided_many, StridedMany)

extern "C" __global__ void __launch_bounds__(kThreads)
    gpuwire_slot_copy(const __grid_constant__ SlotCopy op) {
  await_stream();
  const uint64_t use = use_of(op);
  const Condition condition = condition_of(op, use);
  GridState& grid = op.state->grids[use % kQueueSlots];
  if (op.spins && threadIdx.x == 0 && (op.words_on_gpu || blockIdx.x == 0))
    await(condition, *op.status, op.waiting, op.fills);
  if (op.spins && !op.words_on_gpu) follow_first_block(grid, condition.value, *op.status);
  __syncthreads();
  std::byte* slot = slot_of(op, use);
  // The last thread is the one least likely to have bytes to move.
  if (blockIdx.x == 0 && threadIdx.x == kThreads - 1) handle_header<One>(op, slot, use);
  if (!op.copies) return;
  const Segment segment = segment_of(op, slot);
  for (unsigned tile = blockIdx.x; tile * kTile < segment.size; tile += gridDim.x)
    work(segment, {tile, threadIdx.x, kThreads});
  if (!is_last(&grid.finished_blocks)) return;
  if (gridDim.x > 1 && !op.words_on_gpu) grid.ready = 0;
  // The end that empties a slot only promises that it has read it, and its stores prove that.
  if (op.fills) release(op.same_gpu);
  One::store(abi::word_of(op.posts, use), condition.value + 1);
  count_use(op);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    gpuwire_plan_copy(const __grid_constant__ PlanCopy op) {
  await_stream();
  const uint32_t step = op.state->steps;
  if (op.spins) {
    if (blockIdx.x == 0 && threadIdx.x < op.peer_count)
      await(condition_of(op, threadIdx.x), *op.status, op.peers[threadIdx.x].waiting, op.fills);
    follow_first_block(op.state->grid, 0, *op.status);
  }
  work(op, op.table + step % 2 * op.segment_count, {blockIdx.x, threadIdx.x, kThreads}, gridDim.x);
  if (!is_last(&op.state->grid.finished_blocks)) return;
  op.state->grid.ready = 0;
  op.state->steps = step + 1;
  if (op.fills) release(false);
  post<One>(op, step);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    gpuwire_channel_op(const __grid_constant__ ChannelOp op) {
  await_stream();
  if (op.signals > 0) {
    if (op.channel.path == GPUWIRE_DEVICE_PINNED) {
      gpuwire::device::wait(Block{}, op.channel, op.signals);
    } else if (threadIdx.x == 0) {
      gpuwire::device::wait(One{}, op.channel, op.signals);
    }
  } else if (op.channel.remote != nullptr) {
    abi::put_mapped<Block>(op.channel, op.put, blockIdx.x, gridDim.x);
  } else if (abi::put<Block>(op.channel, op.put)) {
    gpuwire::device::flush(Block{}, op.channel);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    gpuwire_allreduce_direct(const __grid_constant__ Allreduce op) {
  await_stream();
  AllreduceState& state = *op.states[op.own];
  const Thread thread{blockIdx.x, threadIdx.x, kThreads};
  const auto call = static_cast<uint32_t>(Block::once([&] {
    // One load gives both counts, and the last block of a call stores both at once.
    const auto* both = reinterpret_cast<const uint64_t*>(&state);
    uint64_t counts = One::load(both);
    while (op.has_turn && !abi::has_reached(counts >> 32, op.turn)) counts = One::load(both);
    return counts;
  }));
  work(op.publish[call % 2], thread, gridDim.x);
  __syncthreads();
  if (const uint32_t place = threadIdx.x; place < op.count && place != op.own) {
    const uint64_t own = flag_of(op, call);
    release(op.same_gpu);
    One::store(&op.states[place]->flags[call % 2][blockIdx.x][op.own], own);
    uint64_t flag = 0;
    const bool came = abi::poll<One>(*op.status, op.waiting[place], abi::kWaitingForData, [&] {
      return (flag = One::load(&state.flags[call % 2][blockIdx.x][place])) >> 32 == own >> 32;
    });
    if (came && flag != own) One::store(&op.status->mismatch, op.ranks[place] + 1);
  }
  __syncthreads();
  work(op.combine[call % 2], thread, gridDim.x);
  if (!is_last(&state.finished_blocks)) return;
  const uint32_t turn = op.ends_turn ? op.turn + 1 : op.has_turn ? op.turn : state.turn;
  release(true);
  One::store(reinterpret_cast<uint64_t*>(&state), uint64_t{turn} << 32 | (call + 1));
}

extern "C" __global__ void __launch_bounds__(kThreads)
    gpuwire_reduce(const __grid_constant__ Reduce reduce) {
  work(reduce, {blockIdx.x, threadIdx.x, kThreads}, gridDim.x);
  if (reduce.completion.flag != nullptr) raise(reduce.completion);
}

/// With so few registers that it fits on a busy GPU about as easily as the others do.
extern "C" __global__ void __launch_bounds__(kThreads, 4)
    gpuwire_resident(const __grid_constant__ Resident op) {
  resident::run(op);
}

}  // namespace gw::kernel
