#include "api/finalize.hpp"

#include <algorithm>
#include <list>
#include <mutex>

#include "base/elf_object.hpp"
#include "core/progress.hpp"

namespace gw {
namespace {

/// Never destroyed: a program may call MPI_Finalize, or destroy a context, as it exits.
struct Finalization {
  std::mutex mutex;
  std::list<const std::function<void()>*> callbacks;
  std::once_flag intercepted;
  int (*of_mpi)() = nullptr;
};

Finalization& finalization() {
  static Finalization& once = *new Finalization;
  return once;
}

int finalize() {
  {
    const std::lock_guard lock{finalization().mutex};
    for (const auto* callback : finalization().callbacks) (*callback)();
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

}  // namespace

BeforeFinalize::BeforeFinalize(std::function<void()> callback) : callback_{std::move(callback)} {
  if (!uses_progress_thread()) return;
  std::call_once(finalization().intercepted, [] {
    if (const auto error = error_of(intercept_finalize)) {
      log(LogLevel::warn,
          "MPI_Finalize may crash unless every context is destroyed before it: ", error->what());
    }
  });
  const std::lock_guard lock{finalization().mutex};
  finalization().callbacks.push_front(&callback_);
}

BeforeFinalize::~BeforeFinalize() {
  const std::lock_guard lock{finalization().mutex};
  finalization().callbacks.remove(&callback_);
}

}  // namespace gw
