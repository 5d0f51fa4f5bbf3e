#include "dual/interposed.hpp"

#include <dlfcn.h>
#include <mpi.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <mutex>
#include <new>

#include "doubles/proxy_thread.hpp"

namespace {

constinit thread_local uint64_t allocation_count = 0;
std::atomic<uint64_t> mpi_message_count{0};
std::atomic<uint64_t> proxy_poll_count{0};
std::mutex hook_mutex;
std::function<void()> message_hook;

void* counted_allocation(size_t size, size_t alignment) {
  ++allocation_count;
  void* memory = nullptr;
  if (posix_memalign(&memory, std::max(alignment, alignof(std::max_align_t)), size) != 0)
    throw std::bad_alloc{};
  return memory;
}

void count_mpi_message() {
  ++mpi_message_count;
  const std::lock_guard lock{hook_mutex};
  if (message_hook) message_hook();
}

}  // namespace

uint64_t gw::test::allocations_so_far() { return allocation_count; }
uint64_t gw::test::mpi_messages_so_far() { return mpi_message_count; }
uint64_t gw::test::mpi_polls_of_proxy_so_far() { return proxy_poll_count; }

void gw::test::before_mpi_message(std::function<void()> hook) {
  const std::lock_guard lock{hook_mutex};
  message_hook = std::move(hook);
}

// A sanitizer brings its own of every form, so a new and its delete must both be ours.
void* operator new(size_t size) { return counted_allocation(size, 1); }
void* operator new(size_t size, std::align_val_t alignment) {
  return counted_allocation(size, static_cast<size_t>(alignment));
}
void* operator new(size_t size, const std::nothrow_t&) noexcept {
  ++allocation_count;
  return std::malloc(size);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, size_t, std::align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, const std::nothrow_t&) noexcept { std::free(memory); }

extern "C" int PMPI_Isend(const void* buf, int count, MPI_Datatype datatype, int dest, int tag,
                          MPI_Comm comm, MPI_Request* request) {
  static auto* const own = reinterpret_cast<decltype(&PMPI_Isend)>(dlsym(RTLD_NEXT, "PMPI_Isend"));
  count_mpi_message();
  return own(buf, count, datatype, dest, tag, comm, request);
}

extern "C" int PMPI_Send_init(const void* buf, int count, MPI_Datatype datatype, int dest, int tag,
                              MPI_Comm comm, MPI_Request* request) {
  static auto* const own =
      reinterpret_cast<decltype(&PMPI_Send_init)>(dlsym(RTLD_NEXT, "PMPI_Send_init"));
  count_mpi_message();
  return own(buf, count, datatype, dest, tag, comm, request);
}

extern "C" int PMPI_Test(MPI_Request* request, int* flag, MPI_Status* status) {
  static auto* const own = reinterpret_cast<decltype(&PMPI_Test)>(dlsym(RTLD_NEXT, "PMPI_Test"));
  if (emulated::is_proxy_thread()) ++proxy_poll_count;
  return own(request, flag, status);
}
