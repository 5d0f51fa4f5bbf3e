// Making, synchronizing and freeing windows. Each call first ends the plugin's own accesses, and
// then makes the MPI's call, which thereby covers them too.
#include <numeric>

#include "plugin/plugin.hpp"
#include "plugin/wrap.hpp"

namespace gw::plugin {
namespace {

constexpr int kAllRanks = INT_MIN;

/// A window's state ends under the lock.
struct OwnedState {
  OwnedState() = default;
  explicit OwnedState(std::unique_ptr<WindowState> given) : state{std::move(given)} {}
  OwnedState(const OwnedState&) = delete;
  OwnedState& operator=(const OwnedState&) = delete;
  ~OwnedState() {
    const WorkerLock lock{running->worker()};
    state.reset();
  }

  std::unique_ptr<WindowState> state = std::make_unique<WindowState>();
};

void attach_on_gpu(WindowState& state, const Buffer& buffer, int64_t host_word) {
  Worker& worker = plugin().worker();
  {
    const WorkerLock lock{worker};
    state.on_gpu->attach(buffer, {host_word, state.fences});
  }
  poll_until(worker, [&] { return state.on_gpu->is_announced(); });
}

void open_on_gpu(WindowState& state, int64_t id, std::vector<int> peers) {
  const WorkerLock lock{plugin().worker()};
  state.on_gpu.emplace(plugin().windows().all(), id, std::move(peers));
}

[[noreturn]] void refuse_other_jobs() {
  throw Error{GPUWIRE_ERR_UNSUPPORTED,
              "a window with GPU memory needs an intracommunicator within one job."};
}

int create_window(auto call, void* base, MPI_Aint size, auto unit, MPI_Info info, MPI_Comm comm,
                  MPI_Win* handle) {
  return guarded(call.name, ErrorTarget::comm(comm), [&] {
    const bool on_gpu = size > 0 && is_beyond_cpu(base);
    std::vector<int> peers = running != nullptr ? members_of(comm) : std::vector<int>{};
    if (peers.empty() && on_gpu) running != nullptr ? refuse_other_jobs() : refuse_without_init();
    if (peers.empty() || handle == nullptr) return call(base, size, unit, info, comm, handle);

    Buffer buffer;
    const auto fault = error_of([&] {
      if (on_gpu) buffer = check_buffer(base, size, plugin().worker().gpus());
    });
    std::array<int64_t, 4> most{plugin().windows().new_id(), on_gpu ? 1 : 0,
                                size > 0 && !on_gpu ? 1 : 0, fault ? 1 : 0};
    pass_on(PMPI_Allreduce(MPI_IN_PLACE, most.data(), most.size(), MPI_INT64_T, MPI_MAX, comm));
    const auto [id, any_on_gpu, any_on_host, any_fault] = most;
    if (any_fault != 0)
      throw fault.value_or(Error{GPUWIRE_ERR_PEER, "another rank has given a bad buffer."});
    if (any_on_gpu == 0) return call(base, size, unit, info, comm, handle);

    OwnedState made;
    WindowState& state = *made.state;
    state.own = {address_of(base), size, unit, on_gpu ? 1 : 0};
    state.has_host_parts = any_on_host != 0;
    state.extents.resize(peers.size());
    open_on_gpu(state, id, std::move(peers));
    pass_on(PMPI_Allgather(&state.own, sizeof state.own, MPI_BYTE, state.extents.data(),
                           sizeof state.own, MPI_BYTE, comm));
    if (on_gpu) {
      state.host_word = map_pages(page_size());
      attach_on_gpu(state, buffer, 0);
    }
    pass_on(on_gpu ? call(state.host_word.get(), static_cast<MPI_Aint>(page_size()), unit, info,
                          comm, handle)
                   : call(base, size, unit, info, comm, handle));
    plugin().windows().add(*handle, std::move(made.state));
    return PMPI_Barrier(comm);
  });
}

int create_dynamic(auto call, MPI_Info info, MPI_Comm comm, MPI_Win* handle) {
  return guarded(call.name, ErrorTarget::comm(comm), [&] {
    std::vector<int> peers = running != nullptr ? members_of(comm) : std::vector<int>{};
    if (peers.empty() || handle == nullptr) return call(info, comm, handle);
    std::array<int64_t, 2> most{plugin().windows().new_id(), cuda_is_usable() ? 1 : 0};
    pass_on(PMPI_Allreduce(MPI_IN_PLACE, most.data(), most.size(), MPI_INT64_T, MPI_MAX, comm));
    pass_on(call(info, comm, handle));
    if (most[1] == 0) return MPI_SUCCESS;
    open_on_gpu(plugin().windows().add(*handle, std::make_unique<WindowState>()), most[0],
                std::move(peers));
    return PMPI_Barrier(comm);
  });
}

int attach(auto call, MPI_Win handle, void* base, MPI_Aint size) {
  return guarded(call.name, ErrorTarget::window(handle), [&] {
    if (size < 0 || !is_beyond_cpu(base)) return call(handle, base, size);
    WindowState* state = state_of(handle);
    if (state == nullptr || !state->on_gpu || !state->is_dynamic()) {
      throw Error{GPUWIRE_ERR_UNSUPPORTED,
                  "GPU memory needs a window from MPI_Win_create_dynamic, within one job."};
    }
    if (size == 0) return MPI_SUCCESS;
    const Buffer buffer = check_buffer(base, size, plugin().worker().gpus());
    {
      const WorkerLock lock{plugin().worker()};
      if (!state->host_word) {
        Owned word = map_pages(page_size());
        pass_on(call(handle, word.get(), static_cast<MPI_Aint>(page_size())));
        state->host_word = std::move(word);
      }
    }
    attach_on_gpu(*state, buffer, static_cast<int64_t>(address_of(state->host_word.get())));
    return MPI_SUCCESS;
  });
}

int detach(auto call, MPI_Win handle, const void* base) {
  return guarded(call.name, ErrorTarget::window(handle), [&] {
    if (WindowState* state = state_of(handle);
        state != nullptr && state->on_gpu && state->is_dynamic()) {
      const WorkerLock lock{plugin().worker()};
      if (state->on_gpu->detach(base) || is_beyond_cpu(base)) return MPI_SUCCESS;
    }
    return call(handle, base);
  });
}

int get_attribute(auto call, MPI_Win handle, int key, void* value, int* found) {
  const int code = call(handle, key, value, found);
  WindowState* state = code == MPI_SUCCESS && *found != 0 ? state_of(handle) : nullptr;
  if (state == nullptr || state->own.on_gpu == 0) return code;
  if (key == MPI_WIN_BASE) *static_cast<void**>(value) = pointer_to(state->own.base);
  if (key == MPI_WIN_SIZE) *static_cast<MPI_Aint**>(value) = &state->own.size;
  return code;
}

void await_accesses(WindowState& state, int rank) {
  if (!state.on_gpu) return;
  const Window& window = *state.on_gpu;
  {
    const WorkerLock lock{plugin().worker()};
    plugin().worker().submit();
  }
  poll_until(plugin().worker(), [&] {
    if (rank == kAllRanks) return window.unfinished() == 0;
    return rank < 0 || rank >= std::ssize(window.peers()) ||
           window.unfinished(window.peers()[rank]) == 0;
  });
}

/// Returns the first error of an access. None may keep a rank from the MPI's next call.
std::optional<Error> finish_accesses(WindowState& state, int rank) {
  const WorkerLock lock{plugin().worker()};
  std::optional<Error> first = state.on_gpu ? state.on_gpu->take_error() : std::nullopt;
  state.staged.remove_if([&](const std::shared_ptr<StagedAccess>& access) {
    if (rank != kAllRanks && access->rank() != rank) return false;
    if (auto error = error_of([&] { access->finish(); }); !first) first = std::move(error);
    return true;
  });
  return first;
}

void synchronize_memory(const WindowState& state) {
  const WorkerLock lock{plugin().worker()};
  if (state.on_gpu) state.on_gpu->synchronize_memory();
}

/// For a call that completes the accesses to `rank`. Afterwards `note` changes the state.
int completing(const char* name, MPI_Win handle, int rank, const auto& native, const auto& note) {
  return guarded(name, ErrorTarget::window(handle), [&] {
    WindowState* state = state_of(handle);
    if (state == nullptr) return native();
    await_accesses(*state, rank);
    pass_on(native());
    const std::optional<Error> error = finish_accesses(*state, rank);
    note(*state);
    if (error) throw Error{*error};
    return MPI_SUCCESS;
  });
}

/// For any other. `note` runs under the lock, and only if the window may have GPU memory.
int pass(const char* name, MPI_Win handle, const auto& native, const auto& note) {
  return guarded(name, ErrorTarget::window(handle), [&] {
    WindowState* state = state_of(handle);
    if (state == nullptr || !state->on_gpu) return native();
    pass_on(native());
    synchronize_memory(*state);
    const WorkerLock lock{plugin().worker()};
    note(*state);
    return MPI_SUCCESS;
  });
}

int fence(auto call, int assertion, MPI_Win handle) {
  const auto native = [&] {
    WindowState* state = state_of(handle);
    if (state == nullptr || !state->on_gpu) return call(assertion, handle);
    synchronize_memory(*state);
    // Without that assertion, every rank has come by the time that it returns.
    return call(assertion & ~MPI_MODE_NOPRECEDE, handle);
  };
  return completing(call.name, handle, kAllRanks, native, [&](WindowState& state) {
    if (!state.on_gpu) return;
    synchronize_memory(state);
    bool again = state.has_host_parts;
    {
      const WorkerLock lock{plugin().worker()};
      state.in_fence = (assertion & MPI_MODE_NOSUCCEED) == 0;
      again = again || (++state.fences > state.on_gpu->first_fence() && state.is_dynamic());
    }
    // What a staged get has fetched from host memory has only now reached the GPU.
    if (again) pass_on(call(assertion & MPI_MODE_NOSUCCEED, handle));
  });
}

std::vector<int> session_ranks_of(MPI_Group group) {
  int size = 0;
  GW_MPI(Group_size, group, &size);
  std::vector<int> ranks(size);
  std::vector<int> peers(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  if (size > 0)
    GW_MPI(Group_translate_ranks, group, size, ranks.data(), Group{MPI_COMM_WORLD}.get(),
           peers.data());
  return peers;
}

int post_epoch(auto call, MPI_Group group, int assertion, MPI_Win handle) {
  return pass(
      call.name, handle, [&] { return call(group, assertion, handle); },
      [&](WindowState& state) {
        for (const int peer : session_ranks_of(group)) state.on_gpu->post(peer);
        plugin().worker().am().submit();
      });
}

int start_epoch(auto call, MPI_Group group, int assertion, MPI_Win handle) {
  return pass(
      call.name, handle, [&] { return call(group, assertion, handle); },
      [&](WindowState& state) {
        state.in_fence = false;
        for (const int peer : session_ranks_of(group)) {
          state.started.insert(peer);
          ++state.starts[peer];
        }
      });
}

int complete_epoch(auto call, MPI_Win handle) {
  return completing(
      call.name, handle, kAllRanks, [&] { return call(handle); },
      [](WindowState& state) {
        const WorkerLock lock{plugin().worker()};
        state.started.clear();
      });
}

/// For the calls after which the program may look at its memory.
int look(auto call, MPI_Win handle, auto... rest) {
  return pass(
      call.name, handle, [&] { return call(handle, rest...); }, [](WindowState&) {});
}

WindowState::Lock lock_for(int assertion) {
  return (assertion & MPI_MODE_NOCHECK) != 0 ? WindowState::Lock::held : WindowState::Lock::asked;
}

int lock_one(auto call, int kind, int rank, int assertion, MPI_Win handle) {
  return pass(
      call.name, handle, [&] { return call(kind, rank, assertion, handle); },
      [&](WindowState& state) {
        state.in_fence = false;
        state.locks[rank] = lock_for(assertion);
      });
}

int lock_all(auto call, int assertion, MPI_Win handle) {
  return pass(
      call.name, handle, [&] { return call(assertion, handle); },
      [&](WindowState& state) {
        state.in_fence = false;
        state.lock_of_all = lock_for(assertion);
      });
}

int unlock_one(auto call, int rank, MPI_Win handle) {
  return completing(
      call.name, handle, rank, [&] { return call(rank, handle); },
      [&](WindowState& state) {
        const WorkerLock lock{plugin().worker()};
        state.locks.erase(rank);
      });
}

int unlock_all(auto call, MPI_Win handle) {
  return completing(
      call.name, handle, kAllRanks, [&] { return call(handle); },
      [](WindowState& state) {
        const WorkerLock lock{plugin().worker()};
        state.lock_of_all.reset();
        state.locks.clear();
      });
}

int flush_one(auto call, int rank, MPI_Win handle) {
  return completing(
      call.name, handle, rank, [&] { return call(rank, handle); }, [](WindowState&) {});
}

int flush_all(auto call, MPI_Win handle) {
  return completing(
      call.name, handle, kAllRanks, [&] { return call(handle); }, [](WindowState&) {});
}

int free_window(auto call, MPI_Win* handle) {
  WindowState* state = handle != nullptr ? state_of(*handle) : nullptr;
  if (state == nullptr) return call(handle);
  return guarded(call.name, ErrorTarget::window(*handle), [&] {
    await_accesses(*state, kAllRanks);
    // Once it is freed, another thread may get the same handle.
    const MPI_Win same = *handle;
    OwnedState taken{plugin().windows().take(same)};
    const int code = call(handle);
    if (code != MPI_SUCCESS) plugin().windows().add(same, std::move(taken.state));
    if (code == MPI_SUCCESS) synchronize_memory(*state);
    return code;
  });
}

}  // namespace
}  // namespace gw::plugin

using namespace gw::plugin;

GW_WRAP_COUNTED(Win_create, 6, create_window)
GW_WRAP(Win_create_dynamic, 3, create_dynamic)
GW_WRAP(Win_attach, 3, attach)
GW_WRAP(Win_detach, 2, detach)
GW_WRAP(Win_get_attr, 4, get_attribute)
GW_WRAP(Win_free, 1, free_window)
GW_WRAP(Win_fence, 2, fence)
GW_WRAP(Win_post, 3, post_epoch)
GW_WRAP(Win_start, 3, start_epoch)
GW_WRAP(Win_complete, 1, complete_epoch)
GW_WRAP(Win_wait, 1, look)
GW_WRAP(Win_test, 2, look)
GW_WRAP(Win_sync, 1, look)
GW_WRAP(Win_lock, 4, lock_one)
GW_WRAP(Win_lock_all, 2, lock_all)
GW_WRAP(Win_unlock, 2, unlock_one)
GW_WRAP(Win_unlock_all, 1, unlock_all)
GW_WRAP(Win_flush, 2, flush_one)
GW_WRAP(Win_flush_local, 2, flush_one)
GW_WRAP(Win_flush_all, 1, flush_all)
GW_WRAP(Win_flush_local_all, 1, flush_all)
