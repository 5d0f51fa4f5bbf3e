#include "device/gpu.hpp"

#include <bit>
#include <map>

#include "base/log.hpp"
#include "device/activity.hpp"
#include "device/copier.hpp"
#include "device/cuda_stream_work.hpp"
#include "device/peer_check.hpp"

namespace gw {
namespace {

/// The context to work in. Pool and VMM memory have no owner, so we hold the primary context.
class ContextHold {
 public:
  explicit ContextHold(const Allocation& allocation)
      : context_{static_cast<CUcontext>(allocation.context)} {
    if (context_ != nullptr) return;
    CUdevice device = 0;
    GW_CU(cuDeviceGet, &device, allocation.ordinal);
    GW_CU(cuDevicePrimaryCtxRetain, &context_, device);
    primary_ = {context_, [device](CUcontext) { GW_CU_WARN(cuDevicePrimaryCtxRelease, device); }};
  }
  CUcontext get() const { return context_; }

 private:
  CUcontext context_;
  CudaOwner<CUcontext> primary_;
};

class CudaGpu final : public Gpu {
 public:
  CudaGpu(const Allocation& allocation, ProcessCounters& counters)
      : hold_{allocation}, life_{hold_.get()}, ordinal_{allocation.ordinal} {
    life_.run([&] {
      device_ = current_device();
      identity_ = device_identity(device_);
      under_mps_ = is_under_mps(device_);
      rdma_ = rdma_facts(device_);
      if (device_attribute(device_, CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) ==
          0) {
        throw Error{GPUWIRE_ERR_UNSUPPORTED, "GPU ", ordinal_,
                    " cannot address pinned host memory by its host pointer, which gpuwire needs."};
      }
      copier_.emplace(*this, life_, counters);
      load_kernels();
      // After a failure, the first memory that needs the flag tries again, and reports it.
      error_of([&] {
        if (has_sync_memops() || try_sync_memops(kEventTime))
          copies_are_synchronous_ = default_streams_finish(life_, kEventTime);
      });
    });
  }

  uint64_t identity() const override { return identity_; }

  bool under_mps() const override { return under_mps_; }
  bool alive() const override { return life_.alive(); }
  bool has_kernels() const override { return stream_work_.has_value(); }
  ReleaseQueue& releases() override { return *releases_; }

  StreamWork& stream_work() override {
    if (stream_work_) return *stream_work_;
    throw Error{GPUWIRE_ERR_NO_MEMORY, "GPU ", ordinal_, " had no room for gpuwire's kernels. ",
                kFullGpuCure};
  }

  void await_blocking_copies() override {
    if (copies_are_synchronous_.load(std::memory_order_acquire)) return;
    life_.run([&] {
      const bool flagged = has_sync_memops();
      const bool idle = default_streams_finish(life_, kEventTime);
      const bool finished = idle || default_streams_finish(life_, Clock::duration::max());
      if (flagged) return copies_are_synchronous_.store(finished);
      if (finished && !idle) {
        warn_once(
            "sync memops",
            "a call on pool, VMM or managed memory has waited for the default stream, where a "
            "cudaMemcpy into it may be. Give cudaDeviceSyncMemops to cudaSetDeviceFlags "
            "(CUDA 12.1 or later), or use cudaMalloc memory.");
      }
      const std::unique_lock lock{retry_mutex_, std::try_to_lock};
      if (lock && retry_sync_memops_.due(Clock::now()) && try_sync_memops({}))
        copies_are_synchronous_ = default_streams_finish(life_, kEventTime);
    });
  }

  bool owns(const Allocation& allocation) const override {
    if (allocation.context != nullptr) return allocation.context_id == life_.id();
    return allocation.ordinal == ordinal_ && life_.alive();
  }

  void in_context(const std::function<void()>& step) override {
    if (life_.alive()) return life_.run(step);
    step();
  }

  Event copy(const Copy& copy) override { return copier_->copy(copy); }
  Event reduce(const kernel::Reduce& reduce) override { return copier_->reduce(reduce); }
  void submit(Clock::time_point now, size_t expected) override { copier_->submit(now, expected); }

  bool has_resident_kernel() const override { return copier_->has_resident_kernel(); }
  void expect_copy(size_t size) override { copier_->expect_copy(size); }
  void restrict_resident_kernel(const void* worker, std::optional<ResidentUse> use) override {
    const std::lock_guard lock{resident_mutex_};
    if (use) resident_uses_[worker] = *use;
    if (!use) resident_uses_.erase(worker);
    ResidentUse least = resident_uses_.empty() ? ResidentUse::never : ResidentUse::always;
    for (const auto& entry : resident_uses_) least = std::min(least, entry.second);
    // memcheck takes an access to memory that is younger than the kernel for an error.
    static const bool sanitized = std::getenv("NV_SANITIZER_INJECTION_PORT_BASE") != nullptr;
    if (sanitized && least == ResidentUse::predicted) least = ResidentUse::never;
    copier_->use_resident_kernel(least);
  }

  Owned allocate(size_t size) override {
    CUdeviceptr address = 0;
    life_.run([&] { GW_CU(cuMemAlloc, &address, size); });
    return life_.own(pointer_to(address), [](std::byte* p) { GW_CU(cuMemFree, address_of(p)); });
  }

  Owned pin(Range memory) override {
    constexpr unsigned kFlags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
    const auto error = error_of(
        [&] { life_.run([&] { GW_CU(cuMemHostRegister, memory.data, memory.size, kFlags); }); });
    if (error) {
      throw Error{GPUWIRE_ERR_NO_MEMORY,  "cannot pin ",
                  size_text(memory.size), " of host memory: ",
                  error->what(),          ". Free pinned memory, or lower GPUWIRE_CHUNK_SIZE."};
    }
    return life_.own(memory.data, [](std::byte* p) { GW_CU(cuMemHostUnregister, p); });
  }

  IpcHandle export_allocation(std::byte* base) override {
    CUipcMemHandle handle{};
    life_.run([&] { GW_CU(cuIpcGetMemHandle, &handle, address_of(base)); });
    return std::bit_cast<IpcHandle>(handle);
  }

  Owned map_allocation(const IpcHandle& handle) override {
    CUdeviceptr address = 0;
    life_.run([&] {
      const auto open = [&] {
        return driver().cuIpcOpenMemHandle(&address, std::bit_cast<CUipcMemHandle>(handle),
                                           CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
      };
      CUresult result = open();
      if (result == CUDA_ERROR_ALREADY_MAPPED) {
        releases_->hurry();
        result = open();
      }
      if (result == CUDA_ERROR_ALREADY_MAPPED) {
        throw Error{GPUWIRE_ERR_CUDA,
                    "the peer has reused the address of freed memory, which CUDA unmaps only once "
                    "this GPU is idle. Keep message buffers instead of freeing them."};
      }
      if (const auto error = error_of([&] { check_cuda(result, "cuIpcOpenMemHandle"); })) {
        throw Error{
            GPUWIRE_ERR_UNSUPPORTED, error->what(),
            ". Check peer access with 'nvidia-smi topo -p2p w'. Let each rank open every GPU "
            "of its node (Slurm: --gpu-bind=none), and its container share the host's PID "
            "and IPC namespaces."};
      }
    });
    return life_.own(pointer_to(address),
                     [](std::byte* p) { GW_CU(cuIpcCloseMemHandle, address_of(p)); });
  }

  std::byte* probe() const override { return workspace_.get(); }

  bool has_nvlink_to(uint64_t peer) const override {
    bool found = false;
    life_.run([&] { found = has_nvlink(device_, peer); });
    return found;
  }

  const RdmaFacts& rdma() const override { return rdma_; }

  FileDescriptor export_dmabuf(Range pages) override {
    int fd = -1;
    life_.run([&] {
      GW_CU(cuMemGetHandleForAddressRange, &fd, pages.begin(), pages.size,
            CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
    });
    return FileDescriptor{fd};
  }

  void flush_remote_writes() override {
    if (rdma_.needs_flush_for_peers) ++remote_writes_;
    if (rdma_.needs_flush) flush_to(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
  }

  void flush_remote_writes_for_peers() override {
    const uint64_t writes = remote_writes_;
    if (writes == flushed_for_peers_) return;
    flush_to(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES);
    flushed_for_peers_ = writes;
  }

 private:
  void flush_to(CUflushGPUDirectRDMAWritesScope scope) {
    life_.run([&] {
      GW_CU(cuFlushGPUDirectRDMAWrites, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX, scope);
    });
  }

  /// Ample for an event to pass through an idle stream.
  static constexpr std::chrono::microseconds kEventTime{500};
  /// CU_CTX_SYNC_MEMOPS, which has cudaMemcpy and cudaMemset finish before they return.
  static constexpr unsigned kSyncMemops = 0x80;

  static unsigned context_flags() {
    unsigned flags = 0;
    GW_CU(cuCtxGetFlags, &flags);
    return flags;
  }
  static bool has_sync_memops() { return (context_flags() & kSyncMemops) != 0; }

  /// Setting the flag waits for all the work in the context, which may itself wait for this
  /// message, and ends every capture there.
  bool try_sync_memops(Clock::duration patience) {
    if (driver().cuCtxSetFlags == nullptr || may_be_capturing() ||
        activity_of(life_, patience) == Activity::busy)
      return false;
    GW_CU(cuCtxSetFlags, context_flags() | kSyncMemops);
    return true;
  }

  /// A context that has ended or failed runs nothing more.
  Activity activity(Clock::duration patience) {
    copier_->submit(Clock::now(), 0);  // CUDA cannot see a copy that awaits its launch.
    Activity found = Activity::idle;
    if (life_.alive()) error_of([&] { life_.run([&] { found = activity_of(life_, patience); }); });
    return found;
  }

  void load_kernels() {
    try {
      workspace_ = allocate(kProbeSize + Copier::kWorkspaceSize);
      prepare_probe(*this, workspace_.get());
      stream_work_.emplace(*this, life_, copier_->load_kernels(workspace_.get() + kProbeSize));
    } catch (const Error& error) {
      if (error.code() != GPUWIRE_ERR_NO_MEMORY) throw;
      log(LogLevel::warn, "GPU ", ordinal_,
          " has no room for gpuwire's kernels, so small messages, "
          "datatypes and collectives are slower: ",
          error.what(), ". ", kFullGpuCure);
    }
  }

  ContextHold hold_;
  ContextLife life_;
  int ordinal_;
  CUdevice device_ = 0;
  uint64_t identity_ = 0;
  bool under_mps_ = false;
  RdmaFacts rdma_;
  std::atomic<uint64_t> remote_writes_{0};
  std::atomic<uint64_t> flushed_for_peers_{0};  ///< Of those.
  std::mutex resident_mutex_;
  std::map<const void*, ResidentUse> resident_uses_;
  std::mutex retry_mutex_;
  PeriodicTimer retry_sync_memops_{std::chrono::milliseconds{100}};
  /// The context's flag is set, and the copies from before that have ended.
  std::atomic<bool> copies_are_synchronous_{false};
  Owned workspace_;  ///< The probe, and then the copier's part.
  std::optional<Copier> copier_;
  std::optional<CudaStreamWork> stream_work_;
  std::shared_ptr<ReleaseQueue> releases_ =
      std::make_shared<ReleaseQueue>([this](Clock::duration wait) { return activity(wait); });
};

}  // namespace

std::unique_ptr<Gpu> open_gpu(const Allocation& allocation, ProcessCounters& counters) {
  log(LogLevel::info, "first transfer on GPU ", allocation.ordinal);
  const RelaxedCapture relaxed;
  return std::make_unique<CudaGpu>(allocation, counters);
}

}  // namespace gw
