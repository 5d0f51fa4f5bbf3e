// Partitioned sends and receives. Only the MPI can match them, so it works on a host copy, and each
// partition is copied as it becomes ready or arrives.
#include "core/staged_call.hpp"
#include "memory/staging.hpp"
#include "plugin/persistent.hpp"
#include "plugin/sending.hpp"
#include "plugin/wrap.hpp"

#if GW_HAS_MPI_4_CALLS
namespace gw::plugin {
namespace {

class Partitions final : public OnCopies {
 public:
  Partitions(const char* call, Buffer buffer, int count, bool sends)
      : call_{call},
        buffer_{std::move(buffer)},
        copy_{buffer_.range.size},
        copied_(count, true),
        sends_{sends} {
    copy_.note_written(buffer_.range.size);
  }

  std::byte* copy() const { return copy_.data(); }

  /// The MPI reports a partition that does not exist.
  void before_ready(int partition) {
    if (sends_ && exists(partition)) move(partition, 1);
  }
  void after_arrival(int partition) {
    const std::lock_guard lock{mutex_};
    if (sends_ || !exists(partition) || copied_[partition]) return;
    move(partition, 1);
    copied_[partition] = true;
  }

 private:
  bool exists(int partition) const { return partition >= 0 && partition < std::ssize(copied_); }

  void move(size_t first, size_t count) const {
    const size_t each = buffer_.range.size / copied_.size();
    const Buffer part = buffer_.part(first * each, count * each);
    const Buffer on_host{{copy() + first * each, count * each}, {}};
    Worker& worker = plugin().worker();
    buffer_.await_blocking_copies();
    (sends_ ? download : upload)(part, on_host, worker.runtime->pools, worker.settings);
  }

  void before_start() override {
    const std::lock_guard lock{mutex_};
    copied_.assign(copied_.size(), false);
  }

  /// The program may have changed the partitions that it has seen arrive.
  void after_completion() override {
    if (!sends_) {
      const std::lock_guard lock{mutex_};
      for (auto first = copied_.begin(); first != copied_.end();) {
        const auto last = std::find(first, copied_.end(), true);
        move(first - copied_.begin(), last - first);
        first = std::find(last, copied_.end(), false);
      }
      copied_.assign(copied_.size(), true);
    }
    report_staged(plugin().worker(), {call_, StagedCall::partitioned}, buffer_.range.size);
  }

  const char* call_;
  Buffer buffer_;
  BounceBuffer copy_;
  std::mutex mutex_;
  std::vector<bool> copied_;
  bool sends_;
};

/// By the program's handle. Needs the lock. An entry expires when its request is freed.
std::unordered_map<MPI_Request, std::weak_ptr<Partitions>>& all_partitions() {
  static auto& once = *new std::unordered_map<MPI_Request, std::weak_ptr<Partitions>>;
  return once;
}

template <bool kSends>
int init_partitioned(auto call, auto* data, int partitions, MPI_Count count, MPI_Datatype type,
                     int peer, int tag, MPI_Comm comm, MPI_Info info, MPI_Request* handle) {
  return guarded_local(call.name, ErrorTarget::comm(comm), [&] {
    const bool moves = partitions > 0 && count > 0 && handle != nullptr;
    std::optional<Buffer> buffer = moves && peer != MPI_PROC_NULL
                                       ? buffer_on_gpu({data, partitions * count, type})
                                       : std::nullopt;
    if (!buffer) return call(data, partitions, count, type, peer, tag, comm, info, handle);
    const auto own =
        std::make_shared<Partitions>(call.name, std::move(*buffer), partitions, kSends);
    const SharedType packed =
        is_predefined_type(type) && size_if_basic(type) ? nullptr : packed_type(type);
    pass_on(call(own->copy(), partitions, count, packed ? packed->get() : type, peer, tag, comm,
                 info, &own->request));
    hand_out_persistent(own, comm, handle);
    const WorkerLock lock{plugin().worker()};
    std::erase_if(all_partitions(), [](const auto& entry) { return entry.second.expired(); });
    all_partitions()[*handle] = own;
    return MPI_SUCCESS;
  });
}

/// Runs ours(partitions), or `native` for a request on host memory.
int on_partitions(const char* call, MPI_Request handle, const auto& native, const auto& ours) {
  if (running == nullptr || !running->requests().any()) return native();
  std::shared_ptr<Partitions> own;
  ErrorTarget target{};
  {
    const WorkerLock lock{running->worker()};
    const auto found = all_partitions().find(handle);
    const Requests::Entry* entry = running->requests().find(handle);
    if (found != all_partitions().end() && entry != nullptr) {
      own = found->second.lock();
      target = entry->target;
    }
  }
  return own ? guarded_local(call, target, [&] { return ours(*own); }) : native();
}

int ready(auto call, int partition, MPI_Request handle) {
  return on_partitions(
      call.name, handle, [&] { return call(partition, handle); },
      [&](Partitions& own) {
        own.before_ready(partition);
        return call(partition, own.request);
      });
}

int ready_range(auto call, int low, int high, MPI_Request handle) {
  return on_partitions(
      call.name, handle, [&] { return call(low, high, handle); },
      [&](Partitions& own) {
        for (int64_t partition = low; partition <= high; ++partition)
          own.before_ready(static_cast<int>(partition));
        return call(low, high, own.request);
      });
}

int ready_list(auto call, int length, auto* list, MPI_Request handle) {
  return on_partitions(
      call.name, handle, [&] { return call(length, list, handle); },
      [&](Partitions& own) {
        for (int i = 0; list != nullptr && i < length; ++i) own.before_ready(list[i]);
        return call(length, list, own.request);
      });
}

int arrived(auto call, MPI_Request handle, int partition, int* flag) {
  return on_partitions(
      call.name, handle, [&] { return call(handle, partition, flag); },
      [&](Partitions& own) {
        pass_on(call(own.request, partition, flag));
        if (*flag != 0) own.after_arrival(partition);
        return MPI_SUCCESS;
      });
}

}  // namespace
}  // namespace gw::plugin

using namespace gw::plugin;

GW_WRAP(Psend_init, 9, init_partitioned<true>)
GW_WRAP(Precv_init, 9, init_partitioned<false>)
GW_WRAP(Pready, 2, ready)
GW_WRAP(Pready_range, 3, ready_range)
GW_WRAP(Pready_list, 3, ready_list)
GW_WRAP(Parrived, 3, arrived)
#endif
