// What the emulated kernels share. To translate is to check an address, and to replace it by the
// one where the CPU finds that memory.
#pragma once

#include "device/kernels/stream_ops.hpp"
#include "doubles/gpu/machine.hpp"

namespace emulated {

template <class T>
void translate(T*& pointer, size_t size, CUcontext context) {
  pointer = reinterpret_cast<T*>(view(reinterpret_cast<CUdeviceptr>(pointer), size, context));
}

inline void translate_target(std::byte*& pointer, size_t size, CUcontext context) {
  pointer = view_for_writing(reinterpret_cast<CUdeviceptr>(pointer), size, context);
}

void translate(gw::kernel::Segment& segment, CUcontext context);
void translate(gw::kernel::StridedSegment& segment, CUcontext context);
void translate(gw::kernel::Reduce& reduce, CUcontext context);

CUresult launch_resident(CUstream stream, unsigned blocks, const void* arguments);
CUresult launch_slot_copy(CUstream stream, unsigned blocks, const void* arguments);
CUresult launch_plan_copy(CUstream stream, unsigned blocks, const void* arguments);
CUresult launch_channel_op(CUstream stream, unsigned blocks, const void* arguments);
CUresult launch_allreduce(CUstream stream, unsigned blocks, const void* arguments);

}  // namespace emulated
