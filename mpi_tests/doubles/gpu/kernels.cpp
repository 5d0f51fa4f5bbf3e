// Runs the library's own kernel code on the CPU, after checking every address that it is given.
#include <span>
#include <string_view>

#include "doubles/gpu/kernels.hpp"

struct CUfunc_st {
  std::string_view name;
  CUresult (*launch)(CUstream stream, unsigned blocks, const void* arguments);
};

namespace emulated {
namespace {

using namespace gw::kernel;

template <class Arguments>
CUresult launch(CUstream stream, unsigned blocks, const void* arguments) {
  return enqueue(stream,
                 [blocks, given = *static_cast<const Arguments*>(arguments)](CUcontext context) {
                   if (emulated_gpu_controls.fault_next_kernel.exchange(false)) {
                     context->fault = CUDA_ERROR_ILLEGAL_ADDRESS;
                     return true;
                   }
                   Arguments batch = given;
                   for (unsigned i = 0; i < batch.count; ++i) translate(batch.items[i], context);
                   // The loops of a thread stride by the size of its block, so a few threads cover
                   // as much.
                   constexpr unsigned kFewThreads = 3;
                   for (unsigned block = blocks; block-- > 0;) {
                     for (unsigned t = 0; t < kFewThreads; ++t)
                       work(item_of(batch, block), {block, t, kFewThreads});
                   }
                   word_at(reinterpret_cast<CUdeviceptr>(batch.completion.flag), context)
                       .store(batch.completion.value);
                   return true;
                 });
}

CUresult launch_reduce(CUstream stream, unsigned, const void* arguments) {
  return enqueue(stream, [given = *static_cast<const Reduce*>(arguments)](CUcontext context) {
    Reduce reduce = given;
    translate(reduce, context);
    work(reduce, {0, 0, 1}, 1);
    if (reduce.completion.flag != nullptr)
      word_at(reinterpret_cast<CUdeviceptr>(reduce.completion.flag), context)
          .store(reduce.completion.value);
    return true;
  });
}

std::array functions{CUfunc_st{"gpuwire_reduce", launch_reduce},
                     CUfunc_st{"gpuwire_copy_one", launch<CopyOne>},
                     CUfunc_st{"gpuwire_copy_many", launch<CopyMany>},
                     CUfunc_st{"gpuwire_strided_one", launch<StridedOne>},
                     CUfunc_st{"gpuwire_strided_many", launch<StridedMany>},
                     CUfunc_st{"gpuwire_resident", launch_resident},
                     CUfunc_st{"gpuwire_slot_copy", launch_slot_copy},
                     CUfunc_st{"gpuwire_plan_copy", launch_plan_copy},
                     CUfunc_st{"gpuwire_channel_op", launch_channel_op},
                     CUfunc_st{"gpuwire_allreduce_direct", launch_allreduce}};

}  // namespace

void translate(Segment& segment, CUcontext context) {
  translate_target(segment.to, segment.size, context);
  translate(segment.from, segment.size, context);
}

/// The runs may lie in several allocations, so the first and the last byte stand for all.
void translate(StridedSegment& segment, CUcontext context) {
  Shape& shape = segment.shape;
  if (segment.packs) {
    translate_target(segment.packed, segment.size, context);
  } else {
    translate(segment.packed, segment.size, context);
  }
  if (shape.run_count > 1) translate(shape.runs, (shape.run_count + 1) * sizeof(Run), context);
  const CUdeviceptr first = segment.origin + offset_of(shape, segment.first);
  view(segment.origin + offset_of(shape, segment.first + segment.size - 1), 1, context);
  segment.origin += reinterpret_cast<CUdeviceptr>(view(first, 1, context)) - first;
}

void translate(Reduce& reduce, CUcontext context) {
  const std::span targets{reduce.to, reduce.targets};
  for (std::byte*& to : targets) translate_target(to, reduce.size, context);
  for (const std::byte*& from : std::span{reduce.from, reduce.sources}) {
    translate(from, reduce.size, context);
    for (const std::byte* to : targets) {
      if (from != to && from < to + reduce.size && to < from + reduce.size)
        misuse("a reduction's result overlaps a source");
    }
  }
}

}  // namespace emulated

using namespace emulated;

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  return in_context([&](Lock&, CUcontext context) {
    if (emulated_gpu_controls.refuse_modules) return CUDA_ERROR_OUT_OF_MEMORY;
    *module = reinterpret_cast<CUmodule>(context);
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return in_context([&](Lock&, CUcontext context) {
    return module == reinterpret_cast<CUmodule>(context) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  for (CUfunc_st& known : functions) {
    if (known.name != name) continue;
    *function = &known;
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream stream, void** arguments, void**) {
  if (blocks == 0 || threads > kThreads) return CUDA_ERROR_INVALID_VALUE;
  ++emulated_gpu_controls.launches;
  return function->launch(stream, blocks, arguments[0]);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void** extra) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ,
                        config->blockDimX, config->blockDimY, config->blockDimZ,
                        config->sharedMemBytes, config->hStream, arguments, extra);
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  if (attribute != CU_FUNC_ATTRIBUTE_PTX_VERSION) return CUDA_ERROR_INVALID_VALUE;
  *value = 10 * emulated_gpu_controls.compute_capability_major;
  return CUDA_SUCCESS;
}
