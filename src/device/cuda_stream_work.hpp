#pragma once

#include "device/context.hpp"
#include "device/stream_work.hpp"

namespace gw {

class CudaStreamWork final : public StreamWork {
 public:
  /// The context must be current. Loads the kernel now: a lazy load could wait for the GPU to
  /// drain.
  CudaStreamWork(Gpu& gpu, const ContextLife& life, CUmodule module);

  UserStream inspect(void* stream) override;
  void launch(const UserStream& stream, uint32_t blocks, const kernel::SlotCopy& op) override {
    launch(slot_copy_, stream, blocks, &op, starts_early_);
  }
  void launch(const UserStream& stream, uint32_t blocks, const kernel::PlanCopy& op) override {
    launch(plan_copy_, stream, blocks, &op, starts_early_);
  }
  void launch(const UserStream& stream, uint32_t blocks, const kernel::ChannelOp& op) override {
    launch(channel_op_, stream, blocks, &op, starts_early_);
  }
  void launch(const UserStream& stream, uint32_t blocks, const kernel::Allreduce& op) override {
    launch(allreduce_, stream, blocks, &op, starts_early_);
  }
  void launch(const UserStream& stream, uint32_t blocks, const kernel::Reduce& op) override {
    launch(reduce_, stream, blocks, &op, false);
  }
  void copy(const UserStream& stream, std::byte* to, const std::byte* from, size_t size) override;
  void wait_for(const UserStream& stream, const kernel::Condition& condition) override;
  void store(const UserStream& stream, uint32_t* word, uint32_t value) override;
  Owned upload(std::span<const std::byte> bytes, size_t spare) override;
  void synchronize() override;

 private:
  void launch(CUfunction function, const UserStream& stream, uint32_t blocks, const void* arguments,
              bool starts_early);

  Gpu& gpu_;
  const ContextLife& life_;
  CUfunction slot_copy_ = nullptr;
  CUfunction plan_copy_ = nullptr;
  CUfunction channel_op_ = nullptr;
  CUfunction allreduce_ = nullptr;
  CUfunction reduce_ = nullptr;
  /// The kernels wait for their predecessor themselves, which hides a part of their launch.
  bool starts_early_ = false;
};

}  // namespace gw
