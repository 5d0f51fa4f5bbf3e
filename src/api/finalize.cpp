#include "api/finalize.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include "base/elf_object.hpp"
#include "core/progress.hpp"

namespace gw {
namespace {

struct Steps {
  std::function<void()> end_threads;
  std::function<void()> close;
};

/// Never destroyed: a program may call MPI_Finalize, or destroy a context, as it exits.
struct Finalization {
  std::mutex mutex;
  std::map<uint64_t, Steps, std::greater<>> steps;
  uint64_t highest_serial = 0;
  bool has_attribute = false;

  std::once_flag intercepted;
  int (*of_mpi)() = nullptr;
};

Finalization& finalization() {
  static Finalization& once = *new Finalization;
  return once;
}

/// Collective. Above all that these ranks have agreed on so far. A proposal's low half names its
/// process, so no two calls can have the same result.
uint64_t agree_on_serial(const Communicator& comm) {
  int process = 0;
  GW_MPI(Comm_rank, MPI_COMM_WORLD, &process);
  uint64_t& highest = finalization().highest_serial;
  std::unique_lock lock{finalization().mutex};
  uint64_t serial = highest = ((highest >> 32) + 1) << 32 | static_cast<uint32_t>(process);
  lock.unlock();
  GW_MPI(Allreduce, MPI_IN_PLACE, &serial, 1, MPI_UINT64_T, MPI_MAX, comm.get());
  lock.lock();
  highest = std::max(highest, serial);
  return serial;
}

/// One attribute serves all contexts and stays, since MPICH aborts if a callback deletes the next.
int close_on_delete(MPI_Comm, int, void*, void*) {
  std::unique_lock lock{finalization().mutex};
  finalization().has_attribute = false;
  const auto all = std::exchange(finalization().steps, {});
  lock.unlock();
  for (const auto& entry : all) entry.second.close();
  return MPI_SUCCESS;
}

int finalize() {
  {
    const std::lock_guard lock{finalization().mutex};
    for (const auto& entry : finalization().steps) entry.second.end_threads();
  }
  stop_progress_thread();
  return finalization().of_mpi();
}

/// Takes the place of the MPI's own function, below any profiler and whatever the order of linking.
void intercept_finalize() {
  const std::vector<ElfObject> objects = ElfObject::all();
  const auto mpi = std::find_if(objects.begin(), objects.end(), [](const ElfObject& object) {
    return !object.is_program() &&
           !object.exports([](auto name) { return name == "PMPI_Get_library_version"; }).empty();
  });
  if (mpi == objects.end())
    throw Error{GPUWIRE_ERR_UNSUPPORTED, "the MPI is not a shared library."};
  const auto is_finalize = [](std::string_view name) {
    return name == "MPI_Finalize" || name == "PMPI_Finalize";
  };
  const ElfObject::Functions own = mpi->exports(is_finalize);
  finalization().of_mpi = reinterpret_cast<int (*)()>(own.at("PMPI_Finalize"));
  auto* const ours = reinterpret_cast<void*>(finalize);
  // The symbol table serves lazy binding and later libraries; the relocations are those bound now.
  for (const auto& function : own) mpi->redefine(function.first, ours);
  for (const ElfObject& object : objects) {
    if (!object.imports(is_finalize)) continue;
    object.rebind([&](std::string_view name, void* bound) {
      return is_finalize(name) && mpi->contains(bound) ? ours : nullptr;
    });
  }
}

void intercept_or_warn() {
  if (const auto error = error_of(intercept_finalize)) {
    log(LogLevel::warn,
        "MPI_Finalize may crash unless every context is destroyed before it: ", error->what());
  }
}

}  // namespace

FinalizeSteps::FinalizeSteps(const Communicator& comm, std::function<void()> end_threads,
                             std::function<void()> close)
    : serial_{agree_on_serial(comm)} {
  if (uses_progress_thread()) std::call_once(finalization().intercepted, intercept_or_warn);
  const std::lock_guard lock{finalization().mutex};
  if (!std::exchange(finalization().has_attribute, true)) call_at_finalize(close_on_delete);
  finalization().steps.emplace(serial_, Steps{std::move(end_threads), std::move(close)});
}

FinalizeSteps::~FinalizeSteps() {
  const std::lock_guard lock{finalization().mutex};
  finalization().steps.erase(serial_);
}

}  // namespace gw
