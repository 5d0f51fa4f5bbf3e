#include "device/cuda_stream_work.hpp"

#include "device/activity.hpp"

namespace gw {
namespace {

CUstream handle_of(const UserStream& stream) { return static_cast<CUstream>(stream.handle); }

}  // namespace

CudaStreamWork::CudaStreamWork(Gpu& gpu, const ContextLife& life, CUmodule module)
    : gpu_{gpu}, life_{life} {
  GW_CU(cuModuleGetFunction, &slot_copy_, module, "gpuwire_slot_copy");
  GW_CU(cuModuleGetFunction, &plan_copy_, module, "gpuwire_plan_copy");
  GW_CU(cuModuleGetFunction, &channel_op_, module, "gpuwire_channel_op");
  GW_CU(cuModuleGetFunction, &allreduce_, module, "gpuwire_allreduce_direct");
  GW_CU(cuModuleGetFunction, &reduce_, module, "gpuwire_reduce");
  // A new GPU may run code that the driver has compiled from an older generation's PTX.
  int generation = 0;
  GW_CU(cuFuncGetAttribute, &generation, CU_FUNC_ATTRIBUTE_PTX_VERSION, slot_copy_);
  starts_early_ = generation >= 90;
}

UserStream CudaStreamWork::inspect(void* stream) {
  const ContextScope scope{life_.get()};
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  GW_CU(cuStreamGetCaptureInfo_v2, static_cast<CUstream>(stream), &status, &id, nullptr, nullptr,
        nullptr);
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) return {stream, std::nullopt};
  return {stream, id};
}

void CudaStreamWork::launch(CUfunction function, const UserStream& stream, uint32_t blocks,
                            const void* arguments, bool starts_early) {
  CUlaunchAttribute early{};
  early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  early.value.programmaticStreamSerializationAllowed = 1;
  // Drivers before 12.3 cannot capture that attribute.
  const CUlaunchConfig config{blocks, 1,
                              1,      kernel::kThreads,
                              1,      1,
                              0,      handle_of(stream),
                              &early, starts_early && !stream.capture ? 1U : 0U};
  void* first = pointer_to(address_of(arguments));
  const ContextScope scope{life_.get()};
  GW_CU(cuLaunchKernelEx, &config, function, &first, nullptr);
}

void CudaStreamWork::copy(const UserStream& stream, std::byte* to, const std::byte* from,
                          size_t size) {
  const ContextScope scope{life_.get()};
  GW_CU(cuMemcpyAsync, address_of(to), address_of(from), size, handle_of(stream));
}

void CudaStreamWork::wait_for(const UserStream& stream, const kernel::Condition& condition) {
  const ContextScope scope{life_.get()};
  GW_CU(cuStreamWaitValue32, handle_of(stream), address_of(condition.word), condition.value,
        condition.by_bits ? CU_STREAM_WAIT_VALUE_AND : CU_STREAM_WAIT_VALUE_GEQ);
}

void CudaStreamWork::store(const UserStream& stream, uint32_t* word, uint32_t value) {
  const ContextScope scope{life_.get()};
  GW_CU(cuStreamWriteValue32, handle_of(stream), address_of(word), value, 0);
}

Owned CudaStreamWork::upload(std::span<const std::byte> bytes, size_t spare) {
  Owned memory = gpu_.allocate(bytes.size() + spare);
  life_.run([&] {
    // The default stream would break the program's captures. It is the first choice all the same:
    // under MPS, a plan's steps measure a quarter slower after an upload on any other stream.
    CUstream stream = nullptr;
    CudaOwner<CUstream> owner;
    if (may_be_capturing()) {
      GW_CU(cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING, 0);
      owner = life_.own(stream, [](CUstream s) { GW_CU(cuStreamDestroy, s); });
    }
    GW_CU(cuMemcpyAsync, address_of(memory.get()), address_of(bytes.data()), bytes.size(), stream);
    GW_CU(cuStreamSynchronize, stream);
  });
  return memory;
}

void CudaStreamWork::synchronize() {
  if (life_.alive()) life_.run([] { GW_CU(cuCtxSynchronize); });
}

}  // namespace gw
