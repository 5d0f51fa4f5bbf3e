#pragma once

#include <array>

#include "base/spin_lock.hpp"
#include "device/context.hpp"
#include "device/gpu.hpp"
#include "device/resident_kernel.hpp"

namespace gw {

inline constexpr const char* kFullGpuCure = "Leave a few MiB of GPU memory free.";

/// Runs the copies of one GPU: small ones batched into one kernel, large ones on a stream for
/// each direction, so that PCIe works both ways at once.
class Copier {
 public:
  static constexpr size_t kBlockCountsSize = 1 * KiB;
  static constexpr size_t kWorkspaceSize = kBlockCountsSize + sizeof(kernel::ResidentState);

  /// The context must be current.
  Copier(Gpu& gpu, const ContextLife& life, ProcessCounters& counters);

  /// The context must be current. Unless this succeeds, the copy engines do every copy.
  /// The workspace is GPU memory, which must outlive this.
  CUmodule load_kernels(std::byte* workspace);
  void use_resident_kernel(ResidentUse use) { resident_use_.store(use, std::memory_order_relaxed); }
  bool has_resident_kernel() const {
    return resident_ && resident_use_.load(std::memory_order_relaxed) != ResidentUse::never;
  }
  void expect_copy(size_t size);
  Event copy(const Copy& copy);
  Event reduce(kernel::Reduce reduce);
  void submit(Clock::time_point now, size_t expected);

 private:
  /// A stream, and the flag on which it counts its finished work.
  struct Stream {
    CudaOwner<CUstream> handle;
    std::atomic<uint32_t>* flag = nullptr;
    Timeline timeline;
    uint32_t* finished_blocks = nullptr;
    uint32_t issued = 0;
  };
  enum StreamName : uint8_t {
    kSmall,
    kStrided,
    kLarge,
    kToHost,
    kFromHost,
    kReduce,
    kResident,
    kStreamCount
  };

  /// The copies that wait for the next launch of one kernel.
  template <class Many>
  struct Waiting {
    StreamName name;
    CUfunction one = nullptr;
    CUfunction many = nullptr;
    Many batch{};
    uint32_t blocks = 0;
  };

  template <class Many, class Item>
  Event add(Waiting<Many>& waiting, Item item, size_t blocks, Direction direction);
  /// Empty unless the resident kernel has taken it.
  std::optional<Event> try_resident(const kernel::Order& order, size_t size);
  Event add_strided(const Copy& copy);
  /// Null if the GPU has no room for it.
  const kernel::Run* table_of(const Layout& layout, bool& had_it);
  Event copy_by_engine(Stream& stream, const Copy& copy);
  Event copy_runs_by_engine(const Copy& copy);
  static Event signal(Stream& stream);
  template <class Many>
  void launch(Waiting<Many>& waiting);
  /// The kernel's arguments must start with `completion`.
  void launch(Stream& stream, CUfunction function, uint32_t blocks,
              kernel::CompletionFlag& completion);
  void look_for_faults();
  void note_failure(const std::optional<Error>& error);
  void throw_if_failed() const;

  Gpu& gpu_;
  const ContextLife& life_;
  ProcessCounters& counters_;
  SpinLock mutex_;
  uint64_t serial_;
  SharedSegment flags_;  ///< Shared, so that the other end of a copy can see it end.
  Owned flags_pinned_;
  CudaOwner<CUmodule> module_;
  std::array<Stream, kStreamCount> streams_;
  Waiting<kernel::CopyMany> plain_{kSmall};
  Waiting<kernel::StridedMany> strided_{kStrided};
  CUfunction reduce_ = nullptr;
  std::optional<ResidentKernel> resident_;
  std::atomic<ResidentUse> resident_use_{ResidentUse::never};
  bool has_kernels_ = false;
  Copy latest_plain_{};
  size_t last_count_ = 0;
  Clock::time_point last_growth_;
  std::atomic<bool> any_waiting_{false};
  std::atomic<Clock::time_point> next_fault_check_{};
  std::optional<Error> error_;
  std::atomic<const Error*> failure_{nullptr};
};

}  // namespace gw
