// A GPU as the layers above see it. Nothing here needs the CUDA headers.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "base/counters.hpp"
#include "base/error.hpp"
#include "base/posix.hpp"
#include "base/settings.hpp"
#include "device/pointer.hpp"
#include "device/release_queue.hpp"

namespace gw {

enum class Direction : uint8_t {
  within,     ///< Both ends are on this GPU.
  to_peer,    ///< To another GPU's memory that is mapped here, or to managed memory.
  foreign,    ///< To another context of this process, which our kernels cannot reach.
  to_host,    ///< To memory pinned by Gpu::pin.
  from_host,  ///< From memory pinned by Gpu::pin.
};

namespace kernel {
struct Reduce;
}
class Layout;
class StreamWork;

/// The end of a copy whose bytes are not in a row. That end's pointer is the layout's origin.
struct Strided {
  const Layout* layout = nullptr;
  size_t offset = 0;  ///< Among the packed bytes.
  bool is_source = false;
};

struct Copy {
  std::byte* to;
  const std::byte* from;
  size_t size;
  Direction direction;
  Strided strided{};
};

/// For a copy that is in host memory at both ends.
void copy_on_host(const Copy& copy);

/// A word in host memory, on which a stream counts its finished work.
struct Timeline {
  const std::atomic<uint32_t>* flag = nullptr;
  const SharedSegment* segment = nullptr;  ///< Holds the word. Null if another process owns it.
  const std::atomic<const Error*>* failure = nullptr;  ///< Null likewise.
};

/// The end of a copy. A test makes no driver call.
struct Event {
  const Timeline* timeline = nullptr;
  uint32_t value = 0;

  /// Throws if the GPU has failed before the copy.
  bool passed() const {
    if (timeline == nullptr) return true;
    if (static_cast<int32_t>(timeline->flag->load(std::memory_order_acquire) - value) >= 0)
      return true;
    if (const Error* error = timeline->failure != nullptr ? timeline->failure->load() : nullptr)
      throw Error{*error};
    return false;
  }
};

/// What a GPU offers to other PCIe devices.
struct RdmaFacts {
  std::string bus_id;
  bool supported = false;
  bool dmabuf = false;
  bool orders_writes = false;          ///< Queued work sees what another device has written.
  bool needs_flush = false;            ///< It does not, but can be made to.
  bool needs_flush_for_peers = false;  ///< The same for the work of other GPUs.
};

using IpcHandle = std::array<std::byte, 64>;

/// Our streams and kernels in one of the program's CUDA contexts. Any thread may call.
class Gpu {
 public:
  virtual ~Gpu() = default;

  /// The same in every process that sees this GPU.
  virtual uint64_t identity() const = 0;
  virtual bool under_mps() const = 0;
  virtual bool owns(const Allocation& allocation) const = 0;
  /// False once the program has ended the context.
  virtual bool alive() const = 0;
  /// False if the GPU had no room for them. Copies still work, but reductions and queues do not.
  virtual bool has_kernels() const = 0;
  /// For memory without Allocation::sync_memops: ends each cudaMemcpy and cudaMemset that has
  /// returned. It has nothing to do once the context's own flag could be set.
  virtual void await_blocking_copies() = 0;

  /// For other libraries, which expect the context to be current.
  virtual void in_context(const std::function<void()>& step) = 0;

  /// Small copies wait for submit(), which moves them all with one kernel.
  virtual Event copy(const Copy& copy) = 0;
  /// While `expected` more copies are likely, and more keep coming, it lets them gather.
  virtual void submit(Clock::time_point now, size_t expected) = 0;

  /// The least use that any worker allows holds, and none if no worker has said. Empty withdraws
  /// it.
  virtual void restrict_resident_kernel(const void* worker, std::optional<ResidentUse> use) = 0;
  /// True if small copies may need no launch.
  virtual bool has_resident_kernel() const = 0;
  /// A receive of up to `size` bytes begins to wait, which a launch would not hold up.
  virtual void expect_copy(size_t size) = 0;

  /// Starts at once.
  virtual Event reduce(const kernel::Reduce& reduce) = 0;

  virtual StreamWork& stream_work() = 0;

  /// For what these three give, if it may end while the program's kernels run.
  virtual ReleaseQueue& releases() = 0;
  virtual Owned allocate(size_t size) = 0;
  virtual Owned pin(Range host_memory) = 0;
  virtual IpcHandle export_allocation(std::byte* base) = 0;
  /// Some drivers refuse while the peer's earlier memory at that address is mapped in this process.
  /// If that cannot be released now, this throws GPUWIRE_ERR_CUDA.
  virtual Owned map_allocation(const IpcHandle& handle) = 0;
  /// The start of an allocation, for peer_check.hpp. Null if the GPU had no room for it.
  virtual std::byte* probe() const = 0;
  /// False also if this process cannot see the GPU of that identity.
  virtual bool has_nvlink_to(uint64_t peer) const = 0;

  virtual const RdmaFacts& rdma() const = 0;
  /// The range must be whole host pages.
  virtual FileDescriptor export_dmabuf(Range pages) = 0;
  /// Makes what another device has written visible to kernels that are already queued or running.
  virtual void flush_remote_writes() = 0;
  /// Makes the writes that flush_remote_writes() was called for visible to other GPUs too. It makes
  /// no driver call unless there have been new ones.
  virtual void flush_remote_writes_for_peers() = 0;
};

/// Blocks until a copy is over.
inline void await(Gpu& gpu, const Event& event) {
  for (unsigned polls = 1; !event.passed(); ++polls) {
    gpu.submit(Clock::now(), 0);
    if (polls % 256 == 0) std::this_thread::yield();
  }
}

/// Works in the context that owns the allocation, or else in its device's primary context.
std::unique_ptr<Gpu> open_gpu(const Allocation& allocation, ProcessCounters& counters);

/// The GPUs that this process has used so far. Any thread may call.
class Gpus {
 public:
  explicit Gpus(ProcessCounters& counters) : counters_{counters} {}

  bool any() const { return first_.load(std::memory_order_acquire) != nullptr; }

  /// For the ReleaseQueue of each GPU.
  template <class Visit>
  void for_releases(const Visit& visit) const {
    for (const Entry* entry = first_; entry != nullptr; entry = entry->next)
      std::invoke(visit, entry->gpu->releases());
  }

  template <class Visit>
  void for_each(const Visit& visit) const {
    for (const Entry* entry = first_; entry != nullptr; entry = entry->next) visit(*entry->gpu);
  }

  /// Afterwards the allocation holds what the program's blocking copies have written.
  Gpu& owner_of(const Allocation& allocation) {
    Gpu* gpu = find(allocation);
    if (gpu == nullptr) gpu = &open(allocation);
    if (!allocation.sync_memops) gpu->await_blocking_copies();
    return *gpu;
  }

  void submit(Clock::time_point now, size_t expected) {
    for (const Entry* entry = first_; entry != nullptr; entry = entry->next)
      entry->gpu->submit(now, expected);
  }

 private:
  struct Entry {
    std::unique_ptr<Gpu> gpu;
    const Entry* next;
  };

  Gpu* find(const Allocation& allocation) const {
    for (const Entry* entry = first_; entry != nullptr; entry = entry->next) {
      if (entry->gpu->owns(allocation)) return entry->gpu.get();
    }
    return nullptr;
  }

  Gpu& open(const Allocation& allocation) {
    const std::lock_guard lock{mutex_};
    if (Gpu* gpu = find(allocation)) return *gpu;
    first_ = &entries_.emplace_back(Entry{open_gpu(allocation, counters_), first_});
    return *entries_.back().gpu;
  }

  ProcessCounters& counters_;
  std::mutex mutex_;  ///< For adding. Entries never leave, so reading needs none.
  std::deque<Entry> entries_;
  std::atomic<const Entry*> first_{nullptr};
};

}  // namespace gw
