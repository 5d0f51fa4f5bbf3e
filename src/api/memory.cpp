// Registering and allocating buffers.
#include "api/call.hpp"
#include "device/runtime.hpp"

namespace gw {
namespace {

void declare(Session& session, void* data, size_t size) {
  const Buffer buffer = check_buffer(data, size, session.engine.gpus());
  session.engine.cache().declare(buffer);
  session.engine.services().planner.warm_up(buffer);
}

/// CUDA wants the peers to close their mappings before the memory is freed. A peer does so
/// whenever it is in gpuwire or MPI; one that is busy elsewhere must not hang this rank.
void await_release(Session& session) {
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds{1};
  poll_until([&] {
    return session.engine.services().transports.regions_released() || Clock::now() > deadline;
  });
}

}  // namespace
}  // namespace gw

using namespace gw;

gpuwire_result gpuwire_register(gpuwire_context context, void* buffer, size_t size) {
  return guarded(__func__, [&] { locked(context, [&](Session& s) { declare(s, buffer, size); }); });
}

gpuwire_result gpuwire_deregister(gpuwire_context context, void* buffer) {
  return guarded(__func__, [&] {
    locked(context, [&](Session& session) {
      if (session.allocations.contains(buffer)) {
        throw Error{GPUWIRE_ERR_ARGUMENT, buffer, " came from gpuwire_alloc. Call gpuwire_free."};
      }
      session.engine.cache().retract(buffer);
    });
    await_release(session_of(context));
  });
}

gpuwire_result gpuwire_alloc(gpuwire_context context, size_t size, gpuwire_memory memory,
                             void** buffer) {
  return guarded(__func__, [&] {
    required(buffer, "buffer") = nullptr;
    session_of(context);
    if (on_gpu(checked(memory)) && memory != GPUWIRE_MEMORY_DEVICE) {
      throw Error{GPUWIRE_ERR_ARGUMENT, name_of(memory),
                  " memory cannot take the fastest path. Ask for GPUWIRE_MEMORY_DEVICE."};
    }
    if (size == 0) return;
    Owned block = runtime::allocate(memory, size);
    locked(context, [&](Session& session) {
      declare(session, block.get(), size);
      *buffer = block.get();
      session.allocations.emplace(*buffer, std::move(block));
    });
  });
}

gpuwire_result gpuwire_free(gpuwire_context context, void* buffer) {
  return guarded(__func__, [&] {
    if (buffer == nullptr) return;
    const Owned block = locked(context, [&](Session& session) {
      if (!session.allocations.contains(buffer)) {
        throw Error{GPUWIRE_ERR_ARGUMENT, buffer,
                    " did not come from gpuwire_alloc on this context, or was freed already."};
      }
      session.engine.cache().retract(buffer);
      return std::move(session.allocations.extract(buffer).mapped());
    });
    await_release(session_of(context));
  });
}

gpuwire_result gpuwire_export_dmabuf(gpuwire_context context, void* buffer, size_t size, int* fd,
                                     size_t* offset) {
  return guarded(__func__, [&] {
    required(fd, "fd") = -1;
    required(offset, "offset") = 0;
    locked(context, [&](Session& session) {
      const Buffer source = check_buffer(buffer, size, session.engine.gpus());
      if (source.kind() != GPUWIRE_MEMORY_DEVICE && source.kind() != GPUWIRE_MEMORY_VMM) {
        throw Error{GPUWIRE_ERR_ARGUMENT, size, " bytes of ", name_of(source.kind()),
                    " memory cannot be exported. Use cudaMalloc, cuMemMap or gpuwire_alloc."};
      }
      if (!source.gpu->rdma().dmabuf) {
        throw Error{GPUWIRE_ERR_UNSUPPORTED,
                    "this GPU has no dma-buf. It needs NVIDIA's open kernel modules."};
      }
      if (source.kind() == GPUWIRE_MEMORY_VMM) source.gpu->make_copies_synchronous();
      const Range pages = source.range.widened_to(page_size());
      *fd = source.gpu->export_dmabuf(pages).release();
      *offset = source.range.begin() - pages.begin();
    });
  });
}
