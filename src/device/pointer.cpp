#include "device/pointer.hpp"

#include <unistd.h>

#include <array>
#include <cerrno>

#include "device/context.hpp"

namespace gw {
namespace {

// The default model would call the loader for every message.
[[gnu::tls_model("initial-exec")]] constinit thread_local bool known_to_be_permitted = false;
std::atomic<bool> managed_is_host{false};

/// Leaves the values zero for plain host memory. If the program has not started CUDA, or has
/// shut it down, all memory is that. False if this thread may not ask.
template <size_t N>
bool query(uintptr_t address, std::array<CUpointer_attribute, N> names,
           std::array<void*, N> values) {
  const Driver* cuda = find_driver();
  if (cuda == nullptr) return true;
  const CUresult result = cuda->cuPointerGetAttributes(N, names.data(), values.data(), address);
  if (result == CUDA_ERROR_NOT_INITIALIZED || result == CUDA_ERROR_DEINITIALIZED ||
      result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_STUB_LIBRARY) {
    return true;
  }
  if (result == CUDA_ERROR_NOT_PERMITTED) return known_to_be_permitted = false;
  check_cuda(result, "cuPointerGetAttributes");
  return true;
}

bool counts_as_gpu(unsigned type, unsigned managed) {
  return managed != 0 ? !managed_is_host.load(std::memory_order_relaxed)
                      : type == CU_MEMORYTYPE_DEVICE;
}

/// Where CUDA cannot be asked, memory that the CPU cannot read is taken for the GPU's. The ends of
/// the address space hold MPI's sentinels.
bool is_unreadable(uintptr_t address) {
  if (static_cast<intptr_t>(address) < static_cast<intptr_t>(page_size())) return false;
  std::byte first{};
  return !read_process(getpid(), address, {&first, 1}) && errno == EFAULT;
}

/// A VMM buffer may lie across several mappings, each of which can be replaced on its own. The
/// range ends at the first hole, and the id depends on every mapping.
void trace_mappings(Range buffer, Allocation& allocation) {
  constexpr uint64_t kMixer = 0x9e3779b97f4a7c15;
  allocation.range = {buffer.data, 0};
  allocation.id = 0;
  do {
    CUdeviceptr base = 0;
    size_t size = 0;
    uint64_t id = 0;
    query<3>(allocation.range.end(),
             {CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
              CU_POINTER_ATTRIBUTE_BUFFER_ID},
             {&base, &size, &id});
    if (size == 0) return;
    if (allocation.range.size == 0) allocation.range.data = pointer_to(base);
    allocation.range.size = base + size - allocation.range.begin();
    allocation.id = (allocation.id + id) * kMixer;
  } while (allocation.range.end() < buffer.end());
}

Allocation look_up(Range buffer) {
  Allocation found;
  unsigned type = 0;
  unsigned managed = 0;
  unsigned legacy_ipc = 0;
  unsigned rdma = 0;
  unsigned synchronous = 0;
  CUmemoryPool pool = nullptr;
  query<11>(buffer.begin(),
            {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
             CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
             CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
             CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
             CU_POINTER_ATTRIBUTE_RANGE_SIZE, CU_POINTER_ATTRIBUTE_BUFFER_ID,
             CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL},
            {&type, &managed, &legacy_ipc, &rdma, &synchronous, &pool, &found.range.data,
             &found.range.size, &found.id, &found.context, &found.ordinal});
  if (type == 0) return {};
  found.rdma_capable = rdma != 0;
  if (found.context != nullptr)
    GW_CU(cuCtxGetId, static_cast<CUcontext>(found.context), &found.context_id);
  if (managed != 0) {
    found.kind = GPUWIRE_MEMORY_MANAGED;
  } else if (type == CU_MEMORYTYPE_HOST) {
    found.kind = GPUWIRE_MEMORY_PINNED;
  } else if (pool != nullptr) {
    found.kind = GPUWIRE_MEMORY_POOL;
  } else if (legacy_ipc == 0 && found.context == nullptr) {
    found.kind = GPUWIRE_MEMORY_VMM;
    trace_mappings(buffer, found);
  } else {
    found.kind = GPUWIRE_MEMORY_DEVICE;
    // Otherwise a cudaMemcpy into this memory may return, and be sent from, before it has run.
    const unsigned on = 1;
    if (synchronous == 0 && legacy_ipc != 0) {
      const RelaxedCapture relaxed;
      GW_CU(cuPointerSetAttribute, &on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, buffer.begin());
    }
    found.sync_memops = legacy_ipc != 0;
  }
  return found;
}

/// The calling thread's latest allocation among those whose ids share a slot. The table is on the
/// heap, because dlopen has room for only a little thread-local storage. A call from an atexit
/// handler comes after the release, and gets a new table.
Allocation& recent_allocation(uint64_t id) {
  using Table = std::array<Allocation, 128>;
  static constinit thread_local Table* table = nullptr;
  struct Release {
    ~Release() { delete std::exchange(table, nullptr); }
  };
  if (table == nullptr) {
    table = new Table{};
    thread_local const Release at_thread_exit;
  }
  return (*table)[id % table->size()];
}

/// Asks only for the buffer's id, and for the rest if this thread has not seen that id lately.
/// Without `with_pinned`, all host memory comes back as pageable.
Allocation find(Range buffer, bool with_pinned) {
  if (!with_pinned && is_static_heap_or_stack(buffer.begin())) return {};
  unsigned type = 0;
  unsigned managed = 0;
  uint64_t id = 0;
  const bool permitted = query<3>(buffer.begin(),
                                  {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                   CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_BUFFER_ID},
                                  {&type, &managed, &id});
  if (!permitted && is_unreadable(buffer.begin())) {
    throw Error{
        GPUWIRE_ERR_ARGUMENT, "the buffer at ", buffer.data,
        " is not host memory, and CUDA allows a host function no other. Make the call from a "
        "thread of the program, or use a gpuwire queue."};
  }
  if (type == 0 || (!counts_as_gpu(type, managed) && (managed != 0 || !with_pinned))) return {};

  Allocation& known = recent_allocation(id);
  // The mappings behind VMM memory may change while the first one stays.
  if (known.id == id && on_gpu(known.kind) && known.kind != GPUWIRE_MEMORY_VMM &&
      known.range.covers(buffer))
    return known;
  known = look_up(buffer);
  if (known.kind != GPUWIRE_MEMORY_PAGEABLE && !known.range.covers(buffer)) {
    throw Error{GPUWIRE_ERR_ARGUMENT,
                cat("the buffer of ", buffer.size, " bytes at ", buffer.data, " runs ",
                    buffer.end() - known.range.end(), " bytes past the end of its ",
                    name_of(known.kind), " allocation. Check the size and the offset.")};
  }
  return known;
}

}  // namespace

bool cuda_is_usable() { return find_driver() != nullptr; }

bool in_host_function() {
  if (known_to_be_permitted) return false;
  unsigned type = 0;
  // Any other failure is left for the call that needs CUDA to report.
  bool permitted = true;
  error_of([&] {
    permitted = query<1>(address_of(&type), {CU_POINTER_ATTRIBUTE_MEMORY_TYPE}, {&type});
  });
  known_to_be_permitted = permitted;
  return !permitted;
}

void treat_managed_as_host(bool on) { managed_is_host = on; }

bool is_gpu_pointer(const void* pointer) {
  if (is_static_heap_or_stack(address_of(pointer))) return false;
  unsigned type = 0;
  unsigned managed = 0;
  const bool permitted = query<2>(
      address_of(pointer), {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED},
      {&type, &managed});
  return permitted ? counts_as_gpu(type, managed) : is_unreadable(address_of(pointer));
}

Allocation allocation_of(Range buffer) { return find(buffer, true); }

std::optional<Allocation> gpu_allocation_of(Range buffer) {
  const Allocation found = find(buffer, false);
  return on_gpu(found.kind) ? std::optional{found} : std::nullopt;
}

bool still_allocated(const Allocation& allocation) {
  if (in_host_function()) return true;
  if (allocation.kind == GPUWIRE_MEMORY_VMM) return look_up(allocation.range).id == allocation.id;
  uint64_t id = 0;
  query<1>(allocation.range.begin(), {CU_POINTER_ATTRIBUTE_BUFFER_ID}, {&id});
  return id == allocation.id;
}

}  // namespace gw
