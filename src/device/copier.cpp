#include "device/copier.hpp"

extern "C" const unsigned long long gpuwire_kernel_image[];  // NOLINT(modernize-avoid-c-arrays)

namespace gw {
namespace {

constexpr size_t kCacheLine = 128;
/// Above these sizes a copy engine is as quick as a kernel, even if the kernel has company.
constexpr size_t kBatchLimitOverPcie = 64 * KiB;
constexpr size_t kBatchLimit = 2 * MiB;

bool crosses_pcie(const Copy& copy) {
  return copy.direction == Direction::to_host || copy.direction == Direction::from_host;
}

uint32_t blocks_for(size_t size) {
  return static_cast<uint32_t>((size + kernel::kTile - 1) / kernel::kTile);
}

}  // namespace

Copier::Copier(Gpu& gpu, const ContextLife& life, Counters& counters)
    : life_{life},
      counters_{counters},
      flags_{map_pages(page_size())},
      flags_pinned_{gpu.pin({flags_.get(), page_size()})},
      block_counts_{gpu.allocate(kLaneCount * kCacheLine)} {
  CUmodule module = nullptr;
  GW_CU(cuModuleLoadData, &module, gpuwire_kernel_image);
  module_ = life.own(module, [](CUmodule m) { GW_CU(cuModuleUnload, m); });
  GW_CU(cuModuleGetFunction, &copy_one_, module, "gpuwire_copy_one");
  GW_CU(cuModuleGetFunction, &copy_many_, module, "gpuwire_copy_many");

  int lowest = 0;
  int highest = 0;
  GW_CU(cuCtxGetStreamPriorityRange, &lowest, &highest);
  for (size_t i = 0; i < kLaneCount; ++i) {
    Lane& lane = lanes_[i];
    CUstream stream = nullptr;
    GW_CU(cuStreamCreateWithPriority, &stream, CU_STREAM_NON_BLOCKING, highest);
    lane.stream = life.own(stream, [](CUstream s) {
      GW_CU_WARN(cuStreamSynchronize, s);
      GW_CU(cuStreamDestroy, s);
    });
    lane.flag = new (flags_.get() + i * kCacheLine) std::atomic<uint32_t>{0};
    lane.finished_blocks = reinterpret_cast<uint32_t*>(block_counts_.get() + i * kCacheLine);
    GW_CU(cuStreamWriteValue32, stream, address_of(lane.finished_blocks), 0, 0);
  }
}

Fence Copier::copy(const Copy& copy) {
  if (failure_) throw Error{*failure_};
  const size_t limit = crosses_pcie(copy) ? kBatchLimitOverPcie : kBatchLimit;
  if (copy.size <= limit && copy.direction != Direction::foreign) return add_to_batch(copy);
  if (!crosses_pcie(copy)) return copy_by_engine(lanes_[kLarge], copy);
  return copy_by_engine(lanes_[copy.direction == Direction::to_host ? kToHost : kFromHost], copy);
}

void Copier::flush(Clock::time_point now) {
  if (failure_) return;
  failure_ = error_of([&] {
    if (batch_.count > 0) launch_batch();
    if (fault_check_.due(now)) look_for_faults();
  });
}

Fence Copier::add_to_batch(const Copy& copy) {
  if (batch_.count == std::size(batch_.items)) {
    failure_ = error_of([&] { launch_batch(); });
    if (failure_) throw Error{*failure_};
  }
  batch_.items[batch_.count++] = {copy.to, copy.from, static_cast<uint32_t>(copy.size),
                                  batch_blocks_};
  latest_ = copy;
  batch_leaves_gpu_ |= copy.direction != Direction::within;
  batch_blocks_ += blocks_for(copy.size);
  return {*lanes_[kSmall].flag, lanes_[kSmall].issued + 1, failure_};
}

Fence Copier::copy_by_engine(Lane& lane, const Copy& copy) {
  const ContextScope scope{life_.get()};
  GW_CU(cuMemcpyAsync, address_of(copy.to), address_of(copy.from), copy.size, lane.stream.get());
  GW_CU(cuStreamWriteValue32, lane.stream.get(), address_of(lane.flag), lane.issued + 1, 0);
  return {*lane.flag, ++lane.issued, failure_};
}

void Copier::launch_batch() {
  if (batch_.count == 1 && crosses_pcie(latest_)) {
    copy_by_engine(lanes_[kSmall], latest_);  // Alone, it ends 2 to 3 us before a kernel would.
    batch_leaves_gpu_ = false;
  } else if (batch_.count == 1) {
    kernel::CopyOne one{{}, 1, {batch_.items[0]}};
    launch(lanes_[kSmall], copy_one_, one, batch_blocks_);
  } else {
    launch(lanes_[kSmall], copy_many_, batch_, batch_blocks_);
  }
  batch_.count = 0;
  batch_blocks_ = 0;
}

template <class Arguments>
void Copier::launch(Lane& lane, CUfunction function, Arguments& arguments, uint32_t blocks) {
  arguments.signal = {lane.finished_blocks, reinterpret_cast<uint32_t*>(lane.flag), lane.issued + 1,
                      std::exchange(batch_leaves_gpu_, false)};
  void* parameter = &arguments;
  const ContextScope scope{life_.get()};
  GW_CU(cuLaunchKernel, function, blocks, 1, 1, kernel::kThreads, 1, 1, 0, lane.stream.get(),
        &parameter, nullptr);
  ++lane.issued;
  ++counters_.kernels;
}

/// A stream that has faulted never writes its flag, so a wait on it must be ended from here.
void Copier::look_for_faults() {
  for (const Lane& lane : lanes_) {
    if (lane.flag->load(std::memory_order_acquire) == lane.issued) continue;
    if (!life_.alive()) {
      throw Error{GPUWIRE_ERR_CUDA, "the CUDA context was destroyed during a transfer."};
    }
    life_.run([&] {
      const CUresult result = driver().cuStreamQuery(lane.stream.get());
      if (result != CUDA_ERROR_NOT_READY) check_cuda(result, "a copy on the GPU");
    });
  }
}

}  // namespace gw
