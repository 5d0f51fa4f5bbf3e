#include "device/cuda_stream_work.hpp"

#include <algorithm>

#include "device/kernels/reduce.hpp"

namespace gw {

CudaStreamWork::CudaStreamWork(Gpu& gpu, const ContextLife& life, CUmodule module)
    : gpu_{gpu}, life_{life} {
  GW_CU(cuModuleGetFunction, &function_, module, "gpuwire_gated");
  GW_CU(cuModuleGetFunction, &reduce_, module, "gpuwire_reduce");
}

void CudaStreamWork::wait_for(void* stream, const kernel::Gate& gate) {
  const ContextScope scope{life_.get()};
  GW_CU(cuStreamWaitValue32, static_cast<CUstream>(stream), address_of(gate.word), gate.value,
        gate.by_bits ? CU_STREAM_WAIT_VALUE_AND : CU_STREAM_WAIT_VALUE_GEQ);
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

void CudaStreamWork::launch(CUstream stream, kernel::Gated gated, uint32_t most_blocks) {
  void* arguments = &gated;
  GW_CU(cuLaunchKernel, function_, std::clamp(gated.tiles, 1U, most_blocks), 1, 1, kernel::kThreads,
        1, 1, 0, stream, &arguments, nullptr);
}

void CudaStreamWork::enqueue(void* stream, const kernel::Gated& gated) {
  // Blocks that spin must leave room for the kernel that they wait for, if it shares the GPU.
  constexpr uint32_t kMostSpinning = 128;
  constexpr uint32_t kMostBlocks = 256;
  const ContextScope scope{life_.get()};
  for (uint32_t i = 0; !gated.spins && i < gated.gate_count; ++i) wait_for(stream, gated.gates[i]);
  launch(static_cast<CUstream>(stream), gated, gated.spins ? kMostSpinning : kMostBlocks);
}

void CudaStreamWork::enqueue(void* any_stream, const kernel::Gated& gated, const Copy& copy) {
  const ContextScope scope{life_.get()};
  auto* stream = static_cast<CUstream>(any_stream);
  const kernel::Gate& gate = gated.gates[0];
  wait_for(stream, gate);
  if (gated.label != nullptr && !gated.fills) {
    kernel::Gated check = gated;
    check.tiles = 0;
    check.keeps_gates = true;
    launch(stream, check, 1);
  } else if (gated.label != nullptr) {
    store(stream, &gated.label->message, gated.expected.message);
    store(stream, &gated.label->length, gated.expected.length);
  }
  GW_CU(cuMemcpyAsync, address_of(copy.to), address_of(copy.from), copy.size, stream);
  store(stream, gate.word, gate.next);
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
    GW_CU(cuMemcpyAsync, address_of(memory.get()), address_of(bytes.data()), bytes.size(), nullptr);
    GW_CU(cuStreamSynchronize, nullptr);
  });
  return memory;
}

void CudaStreamWork::synchronize() {
  if (life_.alive()) life_.run([] { GW_CU(cuCtxSynchronize); });
}

}  // namespace gw
