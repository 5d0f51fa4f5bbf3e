// Entry points of the kernels. The library embeds them and loads them through the driver.
#include <cuda/atomic>

#include "device/kernels/plan_copy.hpp"
#include "device/kernels/reduce.hpp"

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

/// Reads of one word in host memory are serialized, so one block polls and tells the others.
__device__ void await_semaphores(const PlanCopy& op) {
  const cuda::atomic_ref<uint32_t, cuda::thread_scope_device> ready{op.grid->semaphores_ready};
  // Kernels for later uses of the slot may be waiting too, on other streams.
  const uint32_t this_use = 2 * op.semaphores[0].value + 1;
  if (blockIdx.x == 0 && threadIdx.x < op.semaphore_count) {
    const Semaphore& semaphore = op.semaphores[threadIdx.x];
    const cuda::atomic_ref<uint32_t, cuda::thread_scope_system> word{*semaphore.word};
    while (!is_ready(semaphore, word.load(cuda::memory_order_acquire))) {
    }
  }
  while (blockIdx.x != 0 && threadIdx.x == 0 &&
         ready.load(cuda::memory_order_acquire) != this_use) {
  }
  __syncthreads();
  if (blockIdx.x == 0 && threadIdx.x == 0 && gridDim.x > 1)
    ready.store(this_use, cuda::memory_order_release);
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
    gpuwire_plan_copy(const __grid_constant__ PlanCopy op) {
  if (op.spins) await_semaphores(op);
  // The last thread is the one least likely to have bytes to move.
  if (blockIdx.x == 0 && threadIdx.x == kThreads - 1) handle_header(op);
  // One call on either pointer would crash the compiler of CUDA 12.0.
  if (op.table != nullptr) {
    work(op, op.table, {blockIdx.x, threadIdx.x, kThreads}, gridDim.x);
  } else {
    for (unsigned tile = blockIdx.x; tile < op.tiles; tile += gridDim.x)
      work(op.only, {tile, threadIdx.x, kThreads});
  }
  if (!is_last(&op.grid->finished_blocks)) return;
  op.grid->semaphores_ready = 0;
  if (op.keeps_semaphores) return;
  // The end that empties a slot only promises that it has read it, and its stores prove that.
  if (op.fills) cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_system);
  for (uint32_t i = 0; i < op.semaphore_count; ++i) {
    *static_cast<volatile uint32_t*>(op.semaphores[i].word) = op.semaphores[i].next;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    gpuwire_reduce(const __grid_constant__ Reduce reduce) {
  work(reduce, {blockIdx.x, threadIdx.x, kThreads}, gridDim.x);
  if (reduce.completion.flag != nullptr) raise(reduce.completion);
}

}  // namespace gw::kernel
