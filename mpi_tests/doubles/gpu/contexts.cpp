// Devices and contexts.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <sstream>
#include <thread>

#include "doubles/gpu/machine.hpp"
#include "doubles/proxy_thread.hpp"

emulated::GpuControls emulated_gpu_controls;

namespace emulated {
namespace {

/// Fixed in size, because tests count the allocations of the calling thread.
thread_local std::array<CUcontext, 32> stack;
thread_local size_t stack_depth = 0;

CUcontext top_of_stack() { return stack_depth == 0 ? nullptr : stack[stack_depth - 1]; }

void destroy(Lock& lock, CUcontext context) {
  drain(lock, context);
  drop_memory_of(context);
  std::erase_if(machine().streams, [&](CUstream stream) {
    const std::unique_ptr<CUstream_st> doomed{stream->context == context ? stream : nullptr};
    return doomed != nullptr;
  });
  context->id = 0;
}

}  // namespace

const std::vector<std::string>& bus_ids() {
  static const auto& once = *new auto{[] {
    const char* given = std::getenv("EMULATED_GPU_BUS_IDS");
    std::istringstream list{given != nullptr ? given : "0000:A0:00.0,0000:A1:00.0"};
    std::vector<std::string> ids;
    for (std::string id; std::getline(list, id, ',');) ids.push_back(id);
    return ids;
  }()};
  return once;
}

const std::vector<int>& visible_gpus() {
  static const auto& once = *new auto{[] {
    std::vector<int> all(bus_ids().size());
    std::iota(all.begin(), all.end(), 0);
    const char* given = std::getenv("CUDA_VISIBLE_DEVICES");
    if (given == nullptr) return all;
    std::istringstream list{given};
    std::vector<int> gpus;  // As in CUDA, the list ends at its first wrong entry.
    for (int gpu = 0; list >> gpu && gpu >= 0 && gpu < std::ssize(all); list.ignore())
      gpus.push_back(gpu);
    return gpus;
  }()};
  return once;
}

Machine& machine() {
  static Machine& once = *new Machine;
  return once;
}

CUcontext current_context() {
  CUcontext context = top_of_stack();
  return context == nullptr || context->id == 0 ? nullptr : context;
}

bool is_forbidden() {
  // The call could wait behind one of the program's, which waits for a stream that needs the proxy.
  if (is_proxy_thread()) misuse("a call by the proxy thread");
  if (in_host_function) ++emulated_gpu_controls.forbidden_calls;
  return in_host_function;
}

void misuse(const std::string& what) {
  std::fprintf(stderr, "emulated GPU: %s\n", what.c_str());
  std::abort();
}

}  // namespace emulated

using namespace emulated;

CUresult cuInit(unsigned) {
  if (gpu_count() == 0) return CUDA_ERROR_NO_DEVICE;
  const Lock lock{machine().mutex};
  machine().initialized = true;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_OUT_OF_MEMORY     ? "CUDA_ERROR_OUT_OF_MEMORY"
          : error == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS"
                                                : nullptr;
  return *name != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "emulated failure";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = gpu_count();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < gpu_count() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  std::snprintf(name, size, "Emulated GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  *uuid = {};
  gethostname(uuid->bytes, sizeof uuid->bytes - 1);
  uuid->bytes[sizeof uuid->bytes - 1] = static_cast<char>(visible_gpus().at(device) + 1);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
      *value = 1;
      break;
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
      *value = std::getenv("EMULATED_GPU_CLOSED_MODULE") == nullptr ? 1 : 0;
      break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
      *value =
          emulated_gpu_controls.orders_remote_writes ? CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER : 0;
      break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      *value = emulated_gpu_controls.compute_capability_major;
      break;
    default:
      *value = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetP2PAttribute(int* value, CUdevice_P2PAttribute attribute, CUdevice from,
                                 CUdevice to) {
  if (attribute != CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED)
    misuse("a peer attribute that is not emulated");
  if (from == to) return CUDA_ERROR_INVALID_DEVICE;
  *value = link_between(from, visible_gpus().at(to)) == PeerLink::nvlink ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  const Lock lock{machine().mutex};
  if (!machine().initialized) return CUDA_ERROR_NOT_INITIALIZED;
  *flags = 0;
  *active = machine().contexts.at(device).id != 0 ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  const Lock lock{machine().mutex};
  if (!machine().initialized) return CUDA_ERROR_NOT_INITIALIZED;
  *context = &machine().contexts.at(device);
  if ((*context)->id == 0) {
    **context = {device, ++machine().last_id, CUDA_SUCCESS, new_stream(*context)};
    emulated_gpu_controls.contexts |= 1U << device;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  Lock lock{machine().mutex};
  destroy(lock, &machine().contexts.at(device));
  emulated_gpu_controls.contexts &= ~(1U << device);
  return CUDA_SUCCESS;
}

/// The version that every driver exports, whichever one cuda.h names.
extern "C" CUresult cuCtxCreate_v2(CUcontext* context, unsigned, CUdevice device) {
  const Lock lock{machine().mutex};
  *context = &machine().contexts.emplace_back();
  **context = {device, ++machine().last_id, CUDA_SUCCESS, new_stream(*context)};
  return cuCtxPushCurrent(*context);
}

CUresult cuCtxDestroy(CUcontext context) {
  Lock lock{machine().mutex};
  destroy(lock, context);
  if (top_of_stack() == context) --stack_depth;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  if (is_forbidden()) return CUDA_ERROR_NOT_PERMITTED;
  const Lock lock{machine().mutex};
  *context = top_of_stack();
  return machine().initialized ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (stack_depth > 0) --stack_depth;
  return context != nullptr ? cuCtxPushCurrent(context) : CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (is_forbidden()) return CUDA_ERROR_NOT_PERMITTED;
  if (stack_depth == stack.size()) misuse("contexts are pushed and never popped");
  stack[stack_depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (stack_depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  *context = stack[--stack_depth];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  if (is_forbidden()) return CUDA_ERROR_NOT_PERMITTED;
  const Lock lock{machine().mutex};
  *id = context->id;
  return *id != 0 ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  const Lock lock{machine().mutex};
  if (current_context() == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  *device = current_context()->device;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  return in_context([](Lock& lock, CUcontext context) {
    if (invalidate_captures_in(context)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    drain(lock, context);
    return context->fault;
  });
}

CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -1;
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  if (is_forbidden()) return CUDA_ERROR_NOT_PERMITTED;
  std::swap(capture_mode, *mode);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice device) {
  std::snprintf(id, size, "%s", bus_ids().at(visible_gpus().at(device)).c_str());
  return CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned* flags) {
  return in_context([&](Lock&, CUcontext context) {
    *flags = context->flags;
    return CUDA_SUCCESS;
  });
}

/// The real call waits for all running work. This one waits for the streams that a program has
/// made, but not for the default one, so it does not finish an earlier blocking copy.
extern "C" CUresult cuCtxSetFlags(unsigned flags) {
  return in_context([&](Lock& lock, CUcontext context) {
    if (invalidate_captures_in(context)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    machine().changed.wait(lock, [&] {
      return std::all_of(machine().streams.begin(), machine().streams.end(), [&](CUstream s) {
        return s->context != context || s == context->default_stream || s->queue.empty();
      });
    });
    if ((context->flags & ~flags) != 0) misuse("the program's context flags were overwritten");
    context->flags = flags;
    return CUDA_SUCCESS;
  });
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  *event = new CUevent_st;
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  delete event;
  return CUDA_SUCCESS;
}

extern "C" CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
  return in_context([&](Lock&, CUcontext) {
    if (invalidate_captures_in(context)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    *event = {context, {}};
    return CUDA_SUCCESS;
  });
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget,
                                    CUflushGPUDirectRDMAWritesScope scope) {
  return in_context([&](Lock&, CUcontext context) {
    flush_remote_writes(context);
    ++(scope == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER
           ? emulated_gpu_controls.flushes
           : emulated_gpu_controls.flushes_to_all_devices);
    return CUDA_SUCCESS;
  });
}
