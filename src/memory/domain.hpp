// Memory domains: whatever must be told about memory before it can reach it.
#pragma once

#include <map>
#include <mutex>

#include "device/gpu.hpp"

namespace gw {

/// A range to register.
struct MemParams {
  Range range;
  gpuwire_memory kind = GPUWIRE_MEMORY_PAGEABLE;
  Gpu* gpu = nullptr;                    ///< The GPU that holds the range, or that it serves.
  const SegmentName* segment = nullptr;  ///< Set if the range is shared memory.
  bool all_rails = false;  ///< Register with every HCA that may serve it now, and with none later.
  bool ordered = false;    ///< A write into the range must not pass earlier writes of its HCA.
};

/// A registered range. Destroying it undoes the registration.
class MemHandle {
 public:
  explicit MemHandle(Range range);
  MemHandle(const MemHandle&) = delete;
  MemHandle& operator=(const MemHandle&) = delete;
  virtual ~MemHandle();

  /// Unique in the process, and never 0. Peers know the handle's key by it.
  uint32_t id() const { return *id_; }
  Range range() const { return range_; }
  /// What a peer needs in order to reach the range.
  virtual std::vector<std::byte> pack() const { return {}; }

  /// Expires with the handle.
  std::weak_ptr<const void> watch() const { return id_; }
  /// Rises whenever a handle of this process has ended.
  static uint64_t destroyed();

 private:
  std::shared_ptr<const uint32_t> id_;
  Range range_;
};

/// An HCA, CUDA IPC, shared memory, UCX or gdrcopy. Any thread may call.
class MemoryDomain {
 public:
  virtual ~MemoryDomain() = default;

  /// The part of an allocation to register, so that the buffer is covered.
  virtual Range range_for(Range buffer, Range allocation) const;
  /// True if the whole of a large GPU allocation should be tried first.
  virtual bool prefers_whole() const { return true; }
  virtual std::unique_ptr<MemHandle> register_range(const MemParams& params) = 0;
  /// Why this domain cannot reach the GPU's memory, with the cure. Empty if it can.
  /// Without a GPU, only what would stop every GPU is looked for.
  virtual std::string gpu_obstacle(Gpu* /*gpu*/) { return {}; }
};

/// The domains of a process. Each is opened once, and lasts as long as this does.
class Domains {
 public:
  /// `name` must tell apart all that the arguments could.
  template <class Domain, class... Arguments>
  Domain& open(const std::string& name, Arguments&&... arguments) {
    const std::lock_guard lock{mutex_};
    std::unique_ptr<MemoryDomain>& domain = domains_[name];
    if (!domain) domain = std::make_unique<Domain>(std::forward<Arguments>(arguments)...);
    return static_cast<Domain&>(*domain);
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::unique_ptr<MemoryDomain>> domains_;
};

/// Memory of our own, which stays registered with each domain that has used it.
class RegisteredMemory {
 public:
  RegisteredMemory(const MemParams& params, ProcessCounters& counters)
      : params_{params}, counters_{counters} {}

  const MemParams& params() const { return params_; }
  /// Registers on first use.
  MemHandle& handle(MemoryDomain& domain);

 private:
  MemParams params_;
  ProcessCounters& counters_;
  std::mutex mutex_;
  std::vector<std::pair<MemoryDomain*, std::unique_ptr<MemHandle>>> handles_;
};

}  // namespace gw
