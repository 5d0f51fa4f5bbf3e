// The CUDA driver, loaded at run time.
#pragma once

#include <cuda.h>

#include "base/shared_library.hpp"
#include "base/units.hpp"

// clang-format off
#define GW_CUDA_FUNCTIONS(X)                                                                      \
  X(cuInit) X(cuGetErrorName) X(cuGetErrorString) X(cuPointerGetAttributes)                       \
  X(cuPointerSetAttribute) X(cuDeviceGet) X(cuDeviceGetCount) X(cuDeviceGetName)                  \
  X(cuDeviceGetUuid) X(cuDeviceGetAttribute) X(cuDevicePrimaryCtxRetain)                          \
  X(cuDevicePrimaryCtxRelease) X(cuDevicePrimaryCtxReset) X(cuCtxGetCurrent) X(cuCtxSetCurrent)   \
  X(cuCtxPushCurrent) X(cuCtxPopCurrent) X(cuCtxGetId) X(cuCtxGetDevice) X(cuCtxSynchronize)      \
  X(cuCtxGetStreamPriorityRange) X(cuStreamCreateWithPriority) X(cuStreamDestroy)                 \
  X(cuStreamQuery) X(cuStreamSynchronize) X(cuStreamWriteValue32) X(cuModuleLoadData)             \
  X(cuModuleUnload) X(cuModuleGetFunction) X(cuLaunchKernel) X(cuMemAlloc) X(cuMemFree)           \
  X(cuMemAllocManaged) X(cuMemAllocAsync) X(cuMemFreeAsync) X(cuMemHostAlloc) X(cuMemFreeHost)    \
  X(cuMemHostRegister) X(cuMemHostUnregister) X(cuMemGetInfo) X(cuMemcpy) X(cuMemcpyAsync)        \
  X(cuIpcGetMemHandle) X(cuIpcOpenMemHandle) X(cuIpcCloseMemHandle) X(cuMemAddressReserve)        \
  X(cuMemAddressFree) X(cuMemCreate) X(cuMemRelease) X(cuMemMap) X(cuMemUnmap) X(cuMemSetAccess)  \
  X(cuMemGetAllocationGranularity) X(cuThreadExchangeStreamCaptureMode)                           \
  X(cuDeviceGetPCIBusId) X(cuMemGetHandleForAddressRange) X(cuFlushGPUDirectRDMAWrites)           \
  X(cuCtxGetFlags) X(cuStreamWaitValue32) X(cuStreamIsCapturing) X(cuDevicePrimaryCtxGetState)    \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventQuery) X(cuGraphCreate) X(cuGraphDestroy)           \
  X(cuGraphDebugDotPrint) X(cuEventRecord) X(cuDeviceGetP2PAttribute) X(cuLaunchKernelEx)         \
  X(cuFuncGetAttribute)
// clang-format on

namespace gw {

struct Driver {
  Driver();
  GW_CUDA_FUNCTIONS(GW_DECLARE_FUNCTION)
  CUresult (*cuCtxSetFlags)(unsigned) = nullptr;               ///< From CUDA 12.1.
  CUresult (*cuCtxRecordEvent)(CUcontext, CUevent) = nullptr;  ///< From CUDA 12.5.
  /// The form that every driver from CUDA 12.0 has, and that CUDA 13's header no longer declares.
  CUresult (*cuStreamGetCaptureInfo_v2)(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                                        const CUgraphNode**, size_t*) = nullptr;
};

/// Null on a machine without the driver. Loading it does not initialize CUDA.
const Driver* find_driver();
/// Throws on a machine without the driver.
const Driver& driver();

[[noreturn]] void throw_cuda_error(CUresult result, const char* call);
/// For destructors. Stays quiet if the context, or the whole driver, has already gone.
void warn_if_cuda_failed(CUresult result, const char* call) noexcept;

inline void check_cuda(CUresult result, const char* call) {
  if (result != CUDA_SUCCESS) throw_cuda_error(result, call);
}

#define GW_CU(name, ...) ::gw::check_cuda(::gw::driver().name(__VA_ARGS__), #name)
#define GW_CU_WARN(name, ...) ::gw::warn_if_cuda_failed(::gw::driver().name(__VA_ARGS__), #name)

}  // namespace gw
