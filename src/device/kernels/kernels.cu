// Entry points of the kernels. The library embeds them and loads them through the driver.
#include <cuda/atomic>

#include "device/kernels/strided.hpp"

namespace gw::kernel {
namespace {

/// Tells the CPU that the whole grid's stores are visible, some microseconds before a stream
/// query or an event would.
__device__ void raise(const Signal& signal) {
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (gridDim.x > 1) {
    cuda::atomic_ref<uint32_t, cuda::thread_scope_device> finished{*signal.finished_blocks};
    if (finished.fetch_add(1, cuda::memory_order_acq_rel) + 1 != gridDim.x) return;
    finished.store(0, cuda::memory_order_relaxed);
  }
  // The GPU's L2 cache serves every reader of its memory, so there a device-wide fence is enough.
  if (signal.leaves_gpu) {
    cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_system);
  } else if (gridDim.x == 1) {
    cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_device);
  }
  *static_cast<volatile uint32_t*>(signal.flag) = signal.value;
}

template <class Arguments>
__device__ void run(const Arguments& batch) {
  work(item_of(batch, blockIdx.x), {blockIdx.x, threadIdx.x, kThreads});
  raise(batch.signal);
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

}  // namespace gw::kernel
