#include "core/progress.hpp"

#include <dlfcn.h>

#include <thread>

namespace gw {
namespace {

using std::chrono::microseconds;

/// An idle worker still hears now and then of memory that a peer has freed.
constexpr microseconds kIdlePeriod{5000};
constexpr microseconds kBusyPeriod{100};

using Callback = int (*)();
using Registrar = int (*)(Callback);

Registrar find_registrar(const char* name) {
  return reinterpret_cast<Registrar>(dlsym(RTLD_DEFAULT, name));
}

/// Never destroyed: a program may exit without MPI_Finalize while the thread runs.
struct Registry {
  std::mutex mutex;  ///< Taken before a worker's.
  std::vector<Worker*> workers;
  std::atomic<size_t> count{0};

  std::mutex registration_mutex;
  std::jthread thread;
  std::atomic<bool> finalizing{false};
};

Registry& registry() {
  static Registry& once = *new Registry;
  return once;
}

/// Polls the workers that `wanted` picks without their lock, and that `due` confirms under it.
template <class Wanted, class Due>
void poll_free_workers(const Wanted& wanted, const Due& due) {
  if (WorkerMutex::any_held()) return;
  const std::unique_lock listed{registry().mutex, std::try_to_lock};
  if (!listed) return;
  for (Worker* worker : registry().workers) {
    if (!wanted(*worker)) continue;
    const std::unique_lock lock{worker->mutex(), std::try_to_lock};
    if (!lock) continue;
    if (const Clock::time_point now = Clock::now(); due(*worker, now)) worker->poll(now);
  }
}

int poll_from_mpi() {
  static unsigned calls = 0;  // Reading the clock on every call would slow the MPI's own waits.
  poll_free_workers([](const Worker& w) { return w.may_be_busy() || ++calls % 17 == 0; },
                    [](const Worker& w, Clock::time_point now) {
                      return w.may_be_busy() || now - w.last_poll() > kIdlePeriod;
                    });
  return 0;
}

void poll_from_thread(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    bool busy = false;
    bool looked = false;
    poll_free_workers(
        [&](const Worker& w) {
          busy = busy || w.may_be_busy();
          return looked = true;
        },
        [](const Worker& w, Clock::time_point now) { return now - w.last_poll() >= kBusyPeriod; });
    std::this_thread::sleep_for(busy || !looked ? kBusyPeriod : kIdlePeriod);
  }
}

void start_background() {
  if (mpi_has_progress_hook()) {
    check_mpi(find_registrar("opal_progress_register")(poll_from_mpi), "opal_progress_register");
  } else if (uses_progress_thread()) {
    registry().thread = std::jthread{poll_from_thread};
  }
}

void stop_background() {
  registry().thread = {};
  if (mpi_has_progress_hook()) {
    warn_if_mpi_failed(find_registrar("opal_progress_unregister")(poll_from_mpi),
                       "opal_progress_unregister");
  }
}

}  // namespace

ProgressRegistration::ProgressRegistration(Worker& worker) : worker_{worker} {
  const std::lock_guard serial{registry().registration_mutex};
  if (registry().count == 0) start_background();
  const std::lock_guard lock{registry().mutex};
  registry().workers.push_back(&worker);
  ++registry().count;
}

ProgressRegistration::~ProgressRegistration() {
  const std::lock_guard serial{registry().registration_mutex};
  {
    const std::lock_guard lock{registry().mutex};
    std::erase(registry().workers, &worker_);
  }
  if (--registry().count == 0) stop_background();
}

void stop_progress_thread() {
  const std::lock_guard serial{registry().registration_mutex};
  registry().thread = {};
  registry().finalizing = true;
}

bool mpi_is_thread_safe() {
  int level = 0;
  GW_MPI(Query_thread, &level);
  return level == MPI_THREAD_MULTIPLE && (mpi_has_progress_hook() || !registry().finalizing);
}

std::shared_ptr<WorkerMutex> mutex_for_worker() {
  static const auto& shared = *new auto{std::make_shared<WorkerMutex>()};
  return mpi_is_thread_safe() ? std::make_shared<WorkerMutex>() : shared;
}

bool mpi_has_progress_hook() {
  static const bool found = find_registrar("opal_progress_register") != nullptr &&
                            find_registrar("opal_progress_unregister") != nullptr;
  return found;
}

bool uses_progress_thread() { return !mpi_has_progress_hook() && mpi_is_thread_safe(); }

void poll_workers(const Worker* skipped) {
  if (skipped != nullptr && registry().count.load(std::memory_order_relaxed) <= 1) return;
  poll_free_workers([&](const Worker& w) { return &w != skipped; },
                    [](const Worker&, Clock::time_point) { return true; });
}

void for_each_worker(const std::function<void(Worker&)>& visit) {
  if (WorkerMutex::any_held()) return;
  const std::lock_guard listed{registry().mutex};
  for (Worker* worker : registry().workers) {
    const WorkerLock lock{*worker};
    visit(*worker);
  }
}

}  // namespace gw
