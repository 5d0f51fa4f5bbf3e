#pragma once

#include "device/context.hpp"
#include "device/stream_work.hpp"

namespace gw {

class CudaStreamWork final : public StreamWork {
 public:
  /// The context must be current. Loads the kernel now: a lazy load could wait for the GPU to
  /// drain.
  CudaStreamWork(Gpu& gpu, const ContextLife& life, CUmodule module);

  void enqueue(void* stream, const kernel::PlanCopy& op) override;
  void enqueue(void* stream, const kernel::PlanCopy& op, const Copy& copy) override;
  void enqueue(void* stream, const kernel::Reduce& reduce) override;
  void wait_for(void* stream, const kernel::Semaphore& semaphore) override;
  void store(void* stream, uint32_t* word, uint32_t value) override;
  bool is_capturing(void* stream) override;
  Owned upload(std::span<const std::byte> bytes) override;
  void synchronize() override;

 private:
  void launch(CUstream stream, kernel::PlanCopy op, uint32_t most_blocks);

  Gpu& gpu_;
  const ContextLife& life_;
  CUfunction function_ = nullptr;
  CUfunction reduce_ = nullptr;
};

}  // namespace gw
