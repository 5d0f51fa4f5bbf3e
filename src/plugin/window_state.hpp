// What the plugin keeps for a window. The window itself is always the MPI's, with its attributes,
// its locks and its error handler. A rank with GPU memory gives the MPI a word of host memory.
#pragma once

#include "collective/stage.hpp"
#include "rma/windows.hpp"

namespace gw::plugin {

/// A one-sided call that the MPI makes on host copies of the origin's buffers.
class StagedAccess {
 public:
  StagedAccess(int rank, Stage stage) : rank_{rank}, stage_{std::move(stage)} {}

  int rank() const { return rank_; }
  /// For its request or the window's synchronization, whichever comes first. Needs the lock.
  void finish() {
    if (!std::exchange(finished_, true)) stage_.finish();
  }

 private:
  int rank_;
  Stage stage_;
  bool finished_ = false;
};

/// Needs the lock. Ranks are the window's.
struct WindowState {
  /// What a rank has given to MPI_Win_create.
  struct Extent {
    uint64_t base;
    MPI_Aint size;
    int64_t unit;
    int64_t on_gpu;
  };

  /// An MPI may grant a lock lazily, with the first access of its own.
  enum class Lock : uint8_t { asked, held };

  bool is_dynamic() const { return extents.empty(); }

  std::optional<Window> on_gpu;  ///< Empty if no rank can have GPU memory there.
  std::vector<Extent> extents;
  Extent own{};
  bool has_host_parts = false;
  Owned host_word;
  std::list<std::shared_ptr<StagedAccess>> staged;

  // The access epochs.
  uint64_t fences = 0;
  bool in_fence = false;
  std::optional<Lock> lock_of_all;
  std::unordered_map<int, Lock> locks;
  std::set<int> started;  ///< These two have the session's ranks.
  std::unordered_map<int, uint64_t> starts;
};

class WindowStates {
 public:
  explicit WindowStates(Session& session) : worker_{session.worker}, all_{session} {}

  Windows& all() { return all_; }

  // These take the lock.
  WindowState* find(MPI_Win handle) {
    if (count_.load(std::memory_order_relaxed) == 0) return nullptr;
    const WorkerLock lock{worker_};
    const auto found = states_.find(handle);
    return found != states_.end() ? found->second.get() : nullptr;
  }
  /// Keeps the state that the window has already.
  WindowState& add(MPI_Win handle, std::unique_ptr<WindowState> state) {
    const WorkerLock lock{worker_};
    WindowState& kept = *states_.try_emplace(handle, std::move(state)).first->second;
    count_ = states_.size();
    return kept;
  }
  std::unique_ptr<WindowState> take(MPI_Win handle) {
    const WorkerLock lock{worker_};
    auto node = states_.extract(handle);
    count_ = states_.size();
    return node ? std::move(node.mapped()) : nullptr;
  }
  /// Unique among the windows of all ranks.
  int64_t new_id() { return int64_t{worker_.rank()} << 32 | ++made_; }

 private:
  Worker& worker_;
  Windows all_;
  std::unordered_map<MPI_Win, std::unique_ptr<WindowState>> states_;
  std::atomic<size_t> count_{0};
  std::atomic<uint32_t> made_{0};
};

/// The CPU can reach managed memory, so the MPI may have that.
inline bool is_beyond_cpu(const void* pointer) {
  return is_gpu_pointer(pointer) &&
         allocation_of({pointer_to(address_of(pointer)), 1}).kind != GPUWIRE_MEMORY_MANAGED;
}

}  // namespace gw::plugin
