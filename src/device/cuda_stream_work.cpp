#include "device/cuda_stream_work.hpp"

#include <algorithm>

#include "device/activity.hpp"
#include "device/kernels/reduce.hpp"

namespace gw {

CudaStreamWork::CudaStreamWork(Gpu& gpu, const ContextLife& life, CUmodule module)
    : gpu_{gpu}, life_{life} {
  GW_CU(cuModuleGetFunction, &function_, module, "gpuwire_plan_copy");
  GW_CU(cuModuleGetFunction, &reduce_, module, "gpuwire_reduce");
}

void CudaStreamWork::wait_for(void* stream, const kernel::Semaphore& semaphore) {
  const ContextScope scope{life_.get()};
  GW_CU(cuStreamWaitValue32, static_cast<CUstream>(stream), address_of(semaphore.word),
        semaphore.value, semaphore.by_bits ? CU_STREAM_WAIT_VALUE_AND : CU_STREAM_WAIT_VALUE_GEQ);
}

void CudaStreamWork::store(void* stream, uint32_t* word, uint32_t value) {
  const ContextScope scope{life_.get()};
  GW_CU(cuStreamWriteValue32, static_cast<CUstream>(stream), address_of(word), value, 0);
}

void CudaStreamWork::enqueue(void* stream, const kernel::Reduce& reduce) {
  kernel::Reduce copy = reduce;
  void* arguments = &copy;
  const ContextScope scope{life_.get()};
  GW_CU(cuLaunchKernel, reduce_, kernel::blocks_for(reduce), 1, 1, kernel::kThreads, 1, 1, 0,
        static_cast<CUstream>(stream), &arguments, nullptr);
}

void CudaStreamWork::launch(CUstream stream, kernel::PlanCopy op, uint32_t most_blocks) {
  void* arguments = &op;
  GW_CU(cuLaunchKernel, function_, std::clamp(op.tiles, 1U, most_blocks), 1, 1, kernel::kThreads, 1,
        1, 0, stream, &arguments, nullptr);
}

void CudaStreamWork::enqueue(void* stream, const kernel::PlanCopy& op) {
  // Blocks that spin must leave room for the kernel that they wait for, if it shares the GPU.
  constexpr uint32_t kMostSpinning = 128;
  constexpr uint32_t kMostBlocks = 256;
  const ContextScope scope{life_.get()};
  for (uint32_t i = 0; !op.spins && i < op.semaphore_count; ++i) wait_for(stream, op.semaphores[i]);
  launch(static_cast<CUstream>(stream), op, op.spins ? kMostSpinning : kMostBlocks);
}

void CudaStreamWork::enqueue(void* any_stream, const kernel::PlanCopy& op, const Copy& copy) {
  const ContextScope scope{life_.get()};
  auto* stream = static_cast<CUstream>(any_stream);
  const kernel::Semaphore& semaphore = op.semaphores[0];
  wait_for(stream, semaphore);
  if (op.header != nullptr && !op.fills) {
    kernel::PlanCopy check = op;
    check.tiles = 0;
    check.keeps_semaphores = true;
    launch(stream, check, 1);
  } else if (op.header != nullptr) {
    store(stream, &op.header->message, op.expected.message);
    store(stream, &op.header->length, op.expected.length);
  }
  GW_CU(cuMemcpyAsync, address_of(copy.to), address_of(copy.from), copy.size, stream);
  store(stream, semaphore.word, semaphore.next);
}

bool CudaStreamWork::is_capturing(void* stream) {
  const ContextScope scope{life_.get()};
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  GW_CU(cuStreamIsCapturing, static_cast<CUstream>(stream), &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

Owned CudaStreamWork::upload(std::span<const std::byte> bytes) {
  Owned memory = gpu_.allocate(bytes.size());
  life_.run([&] {
    // The default stream would break the program's captures. It is the first choice all the same:
    // under MPS, a plan's steps measure a quarter slower after an upload on any other stream.
    CUstream stream = nullptr;
    CudaOwner<CUstream> owner;
    if (may_be_capturing()) {
      GW_CU(cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING, 0);
      owner = life_.own(stream, [](CUstream s) { GW_CU(cuStreamDestroy, s); });
    }
    GW_CU(cuMemcpyAsync, address_of(memory.get()), address_of(bytes.data()), bytes.size(), stream);
    GW_CU(cuStreamSynchronize, stream);
  });
  return memory;
}

void CudaStreamWork::synchronize() {
  if (life_.alive()) life_.run([] { GW_CU(cuCtxSynchronize); });
}

}  // namespace gw
