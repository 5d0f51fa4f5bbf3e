// gdrcopy on the emulated GPU, stricter than the real one: it checks alignment, bounds, lifetimes
// and the order of teardown. A mapping faults when it is touched other than by the copy calls.
#include <sys/mman.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

#include "doubles/gdrcopy/controls.hpp"
#include "doubles/gdrcopy/interface.hpp"
#include "doubles/gpu/bus.hpp"

soft_gdrcopy::Controls soft_gdrcopy_controls;

namespace soft_gdrcopy {

struct Session {
  const emulated::Bus& bus;
  int pins = 0;
};

namespace {

constexpr uint32_t kGpuPage = 64 << 10;
/// The driver takes memory from the GPU in blocks of this size, however small the allocation.
constexpr uint64_t kBlock = 2 << 20;

struct Pin {
  Session* session;
  emulated::Allocation allocation;
  uint64_t begin;
  size_t size;
  bool aligned;
  void* mapping = nullptr;
  size_t mapped_size = 0;
};

struct Pins {
  std::mutex mutex;
  std::map<unsigned long, Pin> by_handle;
  unsigned long last_handle = 0;
};

Pins& pins() {
  static Pins& once = *new Pins;
  return once;
}

[[noreturn]] void misuse(const char* what) {
  std::fprintf(stderr, "software gdrcopy: %s\n", what);
  std::abort();
}

uint64_t round_down(uint64_t value, uint64_t unit) { return value / unit * unit; }
uint64_t round_up(uint64_t value, uint64_t unit) { return round_down(value + unit - 1, unit); }

Pin& pin_of(Handle handle) {
  const auto found = pins().by_handle.find(handle.number);
  if (found == pins().by_handle.end()) misuse("a handle that is not pinned");
  return found->second;
}

Pin& pin_of(const Session* session, Handle handle) {
  Pin& pin = pin_of(handle);
  if (pin.session != session) misuse("a handle of another gdr_open");
  return pin;
}

void check_alive(const Pin& pin) {
  if (pin.session->bus.allocation_at(pin.allocation.base).id != pin.allocation.id)
    misuse("the GPU memory has been freed");
}

uint64_t gpu_address_of(const Pin& pin, const void* mapped, size_t size) {
  const size_t offset =
      reinterpret_cast<uintptr_t>(mapped) - reinterpret_cast<uintptr_t>(pin.mapping);
  if (pin.mapping == nullptr || offset > pin.mapped_size || size > pin.mapped_size - offset)
    misuse("a copy outside the mapping");
  check_alive(pin);
  return pin.begin + offset;
}

}  // namespace

Session* gdr_open() {
  const emulated::Bus* bus = emulated::find_bus();
  return bus == nullptr || soft_gdrcopy_controls.refuse_open ? nullptr : new Session{*bus};
}

int gdr_close(Session* session) {
  const std::lock_guard lock{pins().mutex};
  if (session->pins != 0) misuse("closing while buffers are pinned");
  delete session;
  return 0;
}

int gdr_pin_buffer(Session* session, unsigned long address, size_t size, uint64_t token,
                   uint32_t space, Handle* handle) {
  const std::lock_guard lock{pins().mutex};
  if (token != 0 || space != 0) misuse("peer-to-peer tokens are not offered");
  const emulated::Allocation allocation = session->bus.allocation_at(round_down(address, kBlock));
  if (allocation.id == 0 || size == 0 ||
      size > round_up(allocation.base + allocation.size, kBlock) - address) {
    return EINVAL;
  }
  if (soft_gdrcopy_controls.refuse_pinning) return ENOMEM;
  const uint64_t begin = round_down(address, kGpuPage);
  *handle = {++pins().last_handle};
  pins().by_handle[handle->number] = {session, allocation, begin,
                                      round_up(address + size, kGpuPage) - begin, begin == address};
  ++session->pins;
  return 0;
}

int gdr_unpin_buffer(Session* session, Handle handle) {
  const std::lock_guard lock{pins().mutex};
  if (pin_of(session, handle).mapping != nullptr) misuse("unpinning a buffer that is mapped");
  pins().by_handle.erase(handle.number);
  --session->pins;
  return 0;
}

int gdr_map(Session* session, Handle handle, void** mapping, size_t size) {
  const std::lock_guard lock{pins().mutex};
  Pin& pin = pin_of(session, handle);
  if (!pin.aligned) misuse("mapping a buffer that was not pinned at a multiple of 64 KiB");
  if (pin.mapping != nullptr) misuse("mapping a buffer twice");
  if (size == 0 || size > pin.size) misuse("mapping nothing, or more than is pinned");
  check_alive(pin);
  void* pages = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) return ENOMEM;
  *mapping = pin.mapping = pages;
  pin.mapped_size = size;
  ++soft_gdrcopy_controls.live_mappings;
  return 0;
}

int gdr_unmap(Session* session, Handle handle, void* mapping, size_t size) {
  const std::lock_guard lock{pins().mutex};
  Pin& pin = pin_of(session, handle);
  if (mapping == nullptr || mapping != pin.mapping || size != pin.mapped_size)
    misuse("unmapping something other than what was mapped");
  munmap(mapping, size);
  pin.mapping = nullptr;
  --soft_gdrcopy_controls.live_mappings;
  return 0;
}

int gdr_get_info_v2(Session* session, Handle handle, Info* info) {
  const std::lock_guard lock{pins().mutex};
  const Pin& pin = pin_of(session, handle);
  const bool mapped = pin.mapping != nullptr;
  *info = {pin.begin, pin.size, kGpuPage, 0, 0, mapped, mapped, mapped ? 1 : 0};
  return 0;
}

int gdr_copy_to_mapping(Handle handle, void* to, const void* from, size_t size) {
  const std::lock_guard lock{pins().mutex};
  const Pin& pin = pin_of(handle);
  const uint64_t address = gpu_address_of(pin, to, size);
  if (!soft_gdrcopy_controls.lose_writes) pin.session->bus.write_from_cpu(address, from, size);
  ++soft_gdrcopy_controls.writes;
  soft_gdrcopy_controls.bytes_written += size;
  return 0;
}

int gdr_copy_from_mapping(Handle handle, void* to, const void* from, size_t size) {
  const std::lock_guard lock{pins().mutex};
  const Pin& pin = pin_of(handle);
  const uint64_t address = gpu_address_of(pin, from, size);
  if (!soft_gdrcopy_controls.lose_reads) pin.session->bus.read(address, to, size);
  ++soft_gdrcopy_controls.reads;
  return 0;
}

void gdr_runtime_get_version(int* major, int* minor) {
  *major = 2;
  *minor = 4;
}

}  // namespace soft_gdrcopy
