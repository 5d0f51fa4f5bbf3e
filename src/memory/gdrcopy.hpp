#pragma once

#include "memory/domain.hpp"

namespace gw {

/// GPU memory mapped into the CPU by gdrcopy, which is loaded at run time.
class Gdrcopy final : public MemoryDomain {
 public:
  /// By gdrcopy's published figures, this takes less than 3 us.
  static constexpr size_t kLargestRead = 1 * KiB;

  Gdrcopy();
  ~Gdrcopy() override;

  /// False if the node lacks the library, which is usual and needs no warning.
  bool installed() const { return installed_; }
  /// Runs a self-test for each GPU, once.
  std::string gpu_obstacle(Gpu* gpu) override;
  /// The CPU would need page tables for all of it.
  bool prefers_whole() const override { return false; }
  std::unique_ptr<MemHandle> register_range(const MemParams& params) override;
  /// `handle` must be of this domain, and cover the target.
  void write(const MemHandle& handle, std::byte* to, std::span<const std::byte> bytes) const;
  /// Likewise. Each read is a trip over PCIe, so this is slow beyond kLargestRead.
  void read(const MemHandle& handle, std::byte* from, Range into) const;

 private:
  struct Pinning;
  struct Library;
  class Mapping;

  void test(Gpu& gpu);

  std::unique_ptr<Library> library_;
  bool installed_ = false;
  std::string obstacle_;
  std::mutex mutex_;
  std::map<Gpu*, std::string> tested_;
};

}  // namespace gw
