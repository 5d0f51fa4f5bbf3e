// Runs the library's own kernel code on the CPU, after checking every address that it is given.
#include <span>
#include <string_view>

#include "device/kernels/plan_copy.hpp"
#include "device/kernels/reduce.hpp"
#include "doubles/gpu/machine.hpp"

struct CUfunc_st {
  std::string_view name;
  CUresult (*launch)(CUstream stream, unsigned blocks, const void* arguments);
};

namespace emulated {
namespace {

using namespace gw::kernel;

template <class T>
void translate(T*& pointer, size_t size, CUcontext context) {
  pointer = reinterpret_cast<T*>(view(reinterpret_cast<CUdeviceptr>(pointer), size, context));
}

void translate_target(std::byte*& pointer, size_t size, CUcontext context) {
  pointer = view_for_writing(reinterpret_cast<CUdeviceptr>(pointer), size, context);
}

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

CUresult launch_plan_copy(CUstream stream, unsigned blocks, const void* arguments) {
  return enqueue(
      stream, [blocks, op = *static_cast<const PlanCopy*>(arguments)](CUcontext context) {
        const auto word = [&](const Semaphore& semaphore) -> auto& {
          return word_at(reinterpret_cast<CUdeviceptr>(semaphore.word), context);
        };
        const std::span semaphores{op.semaphores, op.semaphore_count};
        if (!std::all_of(semaphores.begin(), semaphores.end(),
                         [&](const Semaphore& g) { return is_ready(g, word(g)); }))
          return false;
        handle_header(op);
        const StridedSegment* table = &op.only;
        if (op.table != nullptr)
          translate(table = op.table, op.segment_count * sizeof *table, context);
        std::vector<StridedSegment> segments{table, table + (op.tiles > 0 ? op.segment_count : 0)};
        for (StridedSegment& segment : segments) translate(segment, context);
        for (unsigned block = 0; block < blocks; ++block)
          work(op, segments.data(), {block, 0, 1}, blocks);
        for (const Semaphore& semaphore : semaphores) {
          if (!op.keeps_semaphores) word(semaphore).store(semaphore.next);
        }
        return true;
      });
}

CUresult launch_reduce(CUstream stream, unsigned, const void* arguments) {
  return enqueue(stream, [given = *static_cast<const Reduce*>(arguments)](CUcontext context) {
    Reduce reduce = given;
    const std::span targets{reduce.to, reduce.targets};
    for (std::byte*& to : targets) translate_target(to, reduce.size, context);
    for (const std::byte*& from : std::span{reduce.from, reduce.sources}) {
      translate(from, reduce.size, context);
      for (const std::byte* to : targets) {
        if (from != to && from < to + reduce.size && to < from + reduce.size)
          misuse("a reduction's result overlaps a source");
      }
    }
    work(reduce, {0, 0, 1}, 1);
    if (reduce.completion.flag != nullptr)
      word_at(reinterpret_cast<CUdeviceptr>(reduce.completion.flag), context)
          .store(reduce.completion.value);
    return true;
  });
}

std::array functions{CUfunc_st{"gpuwire_reduce", launch_reduce},
                     CUfunc_st{"gpuwire_plan_copy", launch_plan_copy},
                     CUfunc_st{"gpuwire_copy_one", launch<CopyOne>},

                     CUfunc_st{"gpuwire_copy_many", launch<CopyMany>},
                     CUfunc_st{"gpuwire_strided_one", launch<StridedOne>},
                     CUfunc_st{"gpuwire_strided_many", launch<StridedMany>}};

}  // namespace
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
