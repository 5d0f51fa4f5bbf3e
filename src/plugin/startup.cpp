// MPI_Init, MPI_Finalize, and the questions that programs ask about GPU support.
#include <gpuwire/plugin.h>

#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "base/posix.hpp"
#include "plugin/interposition.hpp"
#include "plugin/plugin.hpp"
#include "plugin/wrap.hpp"

namespace gw::plugin {
namespace {

/// No error handler exists yet, and the other ranks cannot go on without this one.
void run_or_exit(const auto& step) {
  try {
    return step();
  } catch (const Error& error) {
    std::fprintf(stderr, "gpuwire: %s\n", error.what());
  } catch (const std::bad_alloc&) {
    std::fputs("gpuwire: out of host memory. Give the job more, or raise 'ulimit -v'.\n", stderr);
  } catch (const std::system_error& error) {
    std::fprintf(stderr,
                 "gpuwire: the plugin cannot start: %s. Check 'ulimit -u' and 'ulimit -v'.\n",
                 error.what());
  }
  std::_Exit(EXIT_FAILURE);
}

/// Without memory for the plugin's first messages, Open MPI spins and MPICH aborts without a word.
void require_room_to_start() {
  if (const auto error = error_of([] { map_pages(16 * MiB); }))
    throw Error{error->code(), "the plugin has no room to start: ", error->what()};
}

/// MPI_Finalize deletes the attributes of MPI_COMM_SELF last set first, so the program's own
/// callbacks still run with the plugin.
int close_plugin(MPI_Comm, int, void*, void*) {
  if (const auto error = error_of([] { running->close(); }))
    log(LogLevel::warn, "MPI_Finalize: ", error->what());
  delete std::exchange(running, nullptr);
  return MPI_SUCCESS;
}

int start(int* argc, char*** argv, int required, int* provided) {
  run_or_exit(interpose_at_init);
  // Without a hook in the MPI's progress loop, a thread of ours keeps transfers moving.
  const bool needs_thread = !mpi_has_progress_hook();
  int level = 0;
  const int code =
      PMPI_Init_thread(argc, argv, needs_thread ? MPI_THREAD_MULTIPLE : required, &level);
  if (code != MPI_SUCCESS) return code;
  *provided = needs_thread ? std::min(level, required) : level;
  run_or_exit([&] {
    if (needs_thread && level < MPI_THREAD_MULTIPLE) {
      throw Error{GPUWIRE_ERR_UNSUPPORTED,
                  "the plugin needs MPI_THREAD_MULTIPLE from this MPI, which does not offer it."};
    }
    require_room_to_start();
    running = new Plugin{*provided};
    call_at_finalize(close_plugin);
  });
  return MPI_SUCCESS;
}

/// The MPI_Init of a Fortran program or of a tool must already find us.
[[gnu::constructor]] void on_load() { run_or_exit(interpose_at_load); }

}  // namespace
}  // namespace gw::plugin

using namespace gw;
using namespace gw::plugin;

GW_EXPORT int MPI_Init(int* argc, char*** argv) {
  int provided = 0;
  return start(argc, argv, MPI_THREAD_SINGLE, &provided);
}

GW_EXPORT int MPI_Init_thread(int* argc, char*** argv, int required, int* provided) {
  return start(argc, argv, required, provided);
}

GW_EXPORT int MPI_Query_thread(int* provided) {
  const int code = PMPI_Query_thread(provided);
  if (code == MPI_SUCCESS && running != nullptr) *provided = running->thread_level();
  return code;
}

/// MPICH stops taking its locks before it runs the callback that closes the plugin.
GW_EXPORT int MPI_Finalize() {
  stop_progress_thread();
  return PMPI_Finalize();
}

GW_EXPORT int MPIX_Query_cuda_support() { return cuda_is_usable() ? 1 : 0; }

#ifdef MPIX_GPU_SUPPORT_CUDA
GW_EXPORT int MPIX_GPU_query_support(int type, int* supported) {
  const int code = PMPIX_GPU_query_support(type, supported);
  if (code == MPI_SUCCESS && type == MPIX_GPU_SUPPORT_CUDA) *supported = MPIX_Query_cuda_support();
  return code;
}
#endif

gpuwire_result gpuwire_mpi_get_counter(const char* name, uint64_t* value) {
  if (name == nullptr || value == nullptr) return GPUWIRE_ERR_ARGUMENT;
  const auto error = error_of([&] {
    Worker& worker = gw::plugin::plugin().worker();
    const WorkerLock lock{worker};
    *value = worker.counters.get(name);
  });
  if (error) log(LogLevel::warn, error->what());
  return error ? error->code() : GPUWIRE_SUCCESS;
}

const char* gpuwire_mpi_counter_name(size_t index) {
  static ProcessCounters unused;
  static const auto& all = *new auto{Counters{unused}.named()};
  return index < all.size() ? all[index].first.c_str() : nullptr;
}
