#include "device/copier.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "device/layout.hpp"
#include "device/stream_work.hpp"

extern "C" const unsigned long long gpuwire_kernel_image[];  // NOLINT(modernize-avoid-c-arrays)

namespace gw {
namespace {

constexpr size_t kCacheLine = 128;
/// Above these sizes a copy engine is as quick as a kernel, even if the kernel has company.
constexpr size_t kBatchLimitOverPcie = 64 * KiB;
constexpr size_t kBatchLimitToPeer = 2 * MiB;
constexpr size_t kBatchLimitWithin = 32 * MiB;

bool crosses_pcie(const Copy& copy) {
  return copy.direction == Direction::to_host || copy.direction == Direction::from_host;
}

/// Beyond these, a launch of many blocks is as quick as the few of the resident kernel.
constexpr size_t kLargestOrder = 512 * KiB;
constexpr size_t kMostTilesOfOrder = 4 * size_t{kernel::kResidentBlocks};

kernel::Order order_for(kernel::Order::Kind kind, bool leaves_gpu, size_t tiles) {
  return {kind, leaves_gpu, false, 0, static_cast<uint32_t>(std::max<size_t>(tiles, 1)), {}};
}

kernel::Order order_for(const Copy& copy) {
  const auto size = static_cast<uint32_t>(copy.size);
  if (copy.direction == Direction::from_host && size <= sizeof(kernel::InlineCopy::bytes)) {
    kernel::Order order = order_for(kernel::Order::inline_copy, true, 1);
    order.inlined = {copy.to, size, {}};
    std::copy_n(copy.from, size, order.inlined.bytes);
    return order;
  }
  kernel::Order order = order_for(kernel::Order::copy, copy.direction != Direction::within,
                                  divide_up(size, kernel::kOrderTile));
  order.segment = {copy.to, copy.from, size, 0};
  return order;
}

constexpr auto kWaitForCompany = std::chrono::microseconds{3};

std::atomic<uint64_t> last_serial{0};

/// A stream takes GPU memory. If there is none, the legacy stream stands in.
CudaOwner<CUstream> new_stream(const ContextLife& life, int priority) {
  CUstream made = nullptr;
  const CUresult result =
      driver().cuStreamCreateWithPriority(&made, CU_STREAM_NON_BLOCKING, priority);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    warn_once("streams",
              cat("messages wait for the work on the default stream, because the GPU has "
                  "no room for gpuwire's own streams. ",
                  kFullGpuCure));
    return life.own(CU_STREAM_LEGACY, [](CUstream s) { GW_CU(cuStreamSynchronize, s); });
  }
  check_cuda(result, "cuStreamCreateWithPriority");
  return life.own(made, [](CUstream s) {
    GW_CU_WARN(cuStreamSynchronize, s);
    GW_CU(cuStreamDestroy, s);
  });
}

}  // namespace

Copier::Copier(Gpu& gpu, const ContextLife& life, ProcessCounters& counters)
    : gpu_{gpu},
      life_{life},
      counters_{counters},
      serial_{++last_serial},
      flags_{page_size()},
      flags_pinned_{gpu.pin(flags_.range())} {
  int lowest = 0;
  int highest = 0;
  GW_CU(cuCtxGetStreamPriorityRange, &lowest, &highest);
  for (size_t i = 0; i < kStreamCount; ++i) {
    Stream& stream = streams_[i];
    stream.handle = new_stream(life, highest);
    stream.flag = new (flags_.range().data + i * kCacheLine) std::atomic<uint32_t>{0};
    stream.timeline = {stream.flag, &flags_, &failure_};
  }
}

CUmodule Copier::load_kernels(std::byte* workspace) {
  static_assert(kStreamCount * kCacheLine <= kBlockCountsSize);
  CUmodule module = nullptr;
  GW_CU(cuModuleLoadData, &module, gpuwire_kernel_image);
  module_ = life_.own(module, [](CUmodule m) { GW_CU(cuModuleUnload, m); });
  GW_CU(cuModuleGetFunction, &plain_.one, module, "gpuwire_copy_one");
  GW_CU(cuModuleGetFunction, &plain_.many, module, "gpuwire_copy_many");
  GW_CU(cuModuleGetFunction, &strided_.one, module, "gpuwire_strided_one");
  GW_CU(cuModuleGetFunction, &strided_.many, module, "gpuwire_strided_many");
  GW_CU(cuModuleGetFunction, &reduce_, module, "gpuwire_reduce");
  for (size_t i = 0; i < kStreamCount; ++i) {
    Stream& stream = streams_[i];
    stream.finished_blocks = reinterpret_cast<uint32_t*>(workspace + i * kCacheLine);
    GW_CU(cuStreamWriteValue32, stream.handle.get(), address_of(stream.finished_blocks), 0, 0);
  }
  CUfunction resident = nullptr;
  GW_CU(cuModuleGetFunction, &resident, module, "gpuwire_resident");
  has_kernels_ = true;
  Stream& stream = streams_[kResident];
  if (stream.handle.get() == CU_STREAM_LEGACY)
    return module;  // It would hold up the program's work.
  constexpr size_t kRingOffset = kStreamCount * kCacheLine;
  static_assert(kRingOffset + sizeof(kernel::OrderRing) + sizeof(kernel::ResidentState) <= 4 * KiB);
  std::byte* ring = flags_.range().data + kRingOffset;
  std::byte* state = workspace + kBlockCountsSize;
  const std::byte* zeros = ring + sizeof(kernel::OrderRing);
  GW_CU(cuMemcpyAsync, address_of(state), address_of(zeros), sizeof(kernel::ResidentState),
        stream.handle.get());
  resident_.emplace(ResidentKernel::Parts{
      life_, counters_, resident, stream.handle.get(), reinterpret_cast<kernel::OrderRing*>(ring),
      reinterpret_cast<kernel::ResidentState*>(state), *stream.flag, stream.issued});
  return module;
}

void Copier::note_failure(const std::optional<Error>& error) {
  if (error && !error_) failure_ = &error_.emplace(*error);
}

void Copier::throw_if_failed() const {
  if (error_) throw Error{*error_};
}

std::optional<Event> Copier::try_resident(const kernel::Order& order, size_t size) {
  if (!has_resident_kernel() || size > kLargestOrder || order.tiles > kMostTilesOfOrder ||
      plain_.batch.count + strided_.batch.count > 0)
    return std::nullopt;
  const ResidentUse use = resident_use_.load(std::memory_order_relaxed);
  bool taken = false;
  // An order that no kernel serves would hold up all the later ones.
  note_failure(error_of([&] { taken = resident_->try_order(order, use); }));
  throw_if_failed();
  if (!taken) return std::nullopt;
  return Event{&streams_[kResident].timeline, streams_[kResident].issued};
}

void Copier::expect_copy(size_t size) {
  if (!has_resident_kernel() || size > kLargestOrder) return;
  const std::lock_guard lock{mutex_};
  if (error_ || !life_.alive()) return;
  note_failure(
      error_of([&] { resident_->on_wait(resident_use_.load(std::memory_order_relaxed)); }));
}

Event Copier::copy(const Copy& copy) {
  const std::lock_guard lock{mutex_};
  throw_if_failed();
  if (copy.strided.layout != nullptr) return add_strided(copy);
  const size_t limit = crosses_pcie(copy)                    ? kBatchLimitOverPcie
                       : copy.direction == Direction::within ? kBatchLimitWithin
                                                             : kBatchLimitToPeer;
  if (copy.size <= limit && copy.direction != Direction::foreign && has_kernels_) {
    if (const auto event = try_resident(order_for(copy), copy.size)) return *event;
    const kernel::Segment segment{copy.to, copy.from, static_cast<uint32_t>(copy.size), 0};
    const Event event = add(plain_, segment, divide_up(copy.size, kernel::kTile), copy.direction);
    latest_plain_ = copy;
    return event;
  }
  if (!crosses_pcie(copy)) return copy_by_engine(streams_[kLarge], copy);
  return copy_by_engine(streams_[copy.direction == Direction::to_host ? kToHost : kFromHost], copy);
}

void Copier::submit(Clock::time_point now, size_t expected) {
  const bool check = now >= next_fault_check_.load(std::memory_order_relaxed);
  const bool awake = resident_ && resident_->is_awake();
  if (!check && !awake && !any_waiting_.load(std::memory_order_acquire)) return;
  const std::lock_guard lock{mutex_};
  if (awake) resident_->on_poll(now);
  if (error_ || (!check && !any_waiting_.load(std::memory_order_relaxed))) return;
  // A launch costs more than the few microseconds that the rest of a burst takes to arrive.
  const size_t count = plain_.batch.count + strided_.batch.count;
  if (std::exchange(last_count_, count) != count) last_growth_ = now;
  if (count > 0 && expected > 0 && now - last_growth_ < kWaitForCompany) return;
  last_count_ = 0;
  if (resident_ && count > kernel::kOrderSlots) resident_->on_burst();
  if (check) next_fault_check_ = now + std::chrono::milliseconds{100};
  note_failure(error_of([&] {
    launch(plain_);
    launch(strided_);
    if (check) look_for_faults();
  }));
  any_waiting_.store(false, std::memory_order_release);
  if (awake) resident_->on_return();
}

template <class Many, class Item>
Event Copier::add(Waiting<Many>& waiting, Item item, size_t blocks, Direction direction) {
  Many& batch = waiting.batch;
  if (batch.count == std::size(batch.items)) {
    note_failure(error_of([&] { launch(waiting); }));
    throw_if_failed();
  }
  item.first_block = waiting.blocks;
  batch.items[batch.count++] = item;
  batch.completion.leaves_gpu |= direction != Direction::within;
  waiting.blocks += static_cast<uint32_t>(blocks);
  any_waiting_.store(true, std::memory_order_relaxed);
  return {&streams_[waiting.name].timeline, streams_[waiting.name].issued + 1};
}

Event Copier::add_strided(const Copy& copy) {
  if (copy.direction == Direction::foreign) {
    throw Error{GPUWIRE_ERR_UNSUPPORTED, "a kernel cannot pack into another GPU of the same rank."};
  }
  if (!has_kernels_) return copy_runs_by_engine(copy);
  const Layout& layout = *copy.strided.layout;
  const kernel::Run* table = nullptr;
  bool had_table = false;
  if (layout.shape().run_count > 1) {
    table = table_of(layout, had_table);
    if (table == nullptr) return copy_runs_by_engine(copy);
  }
  const auto [segment, tiles] = segment_of(copy, table);
  // A table reaches the GPU on the stream of the launches.
  if (const Stream& launches = streams_[kStrided];
      table == nullptr ||
      (had_table && launches.flag->load(std::memory_order_acquire) == launches.issued)) {
    kernel::Order order =
        order_for(kernel::Order::strided, copy.direction != Direction::within, tiles);
    order.strided_segment = segment;
    if (const auto event = try_resident(order, copy.size)) return *event;
  }
  return add(strided_, segment, tiles, copy.direction);
}

const kernel::Run* Copier::table_of(const Layout& layout, bool& had_it) {
  static std::mutex tables_mutex;  // The GPUs of a process share a layout.
  const std::lock_guard lock{tables_mutex};
  Owned& table = layout.tables()[serial_];
  had_it = table != nullptr;
  if (!table) {
    const auto runs = std::as_bytes(layout.runs());
    Owned made;
    try {
      made = gpu_.releases().deferred(gpu_.allocate(runs.size()), runs.size());
    } catch (const Error& error) {
      if (error.code() != GPUWIRE_ERR_NO_MEMORY) throw;
      warn_once("table", cat("a datatype is copied block by block, because the GPU has no room for "
                             "its table: ",
                             error.what(), ". ", kFullGpuCure));
      return nullptr;
    }
    life_.run([&] {
      GW_CU(cuMemcpyAsync, address_of(made.get()), address_of(runs.data()), runs.size(),
            streams_[kStrided].handle.get());
    });
    table = std::move(made);
  }
  return reinterpret_cast<const kernel::Run*>(table.get());
}

Event Copier::copy_by_engine(Stream& stream, const Copy& copy) {
  const ContextScope scope{life_.get()};
  GW_CU(cuMemcpyAsync, address_of(copy.to), address_of(copy.from), copy.size, stream.handle.get());
  return signal(stream);
}

Event Copier::copy_runs_by_engine(const Copy& copy) {
  const auto [layout, first, packs] = copy.strided;
  const std::span runs = layout->runs();
  kernel::Shape shape = layout->shape();
  shape.runs = runs.data();
  Stream& stream = streams_[kLarge];
  const ContextScope scope{life_.get()};
  for (size_t done = 0; done < copy.size;) {
    const uint64_t within = (first + done) % shape.list_size;
    const auto next = std::partition_point(
        runs.begin(), runs.end(), [&](const kernel::Run& run) { return run.start <= within; });
    const size_t size = std::min(next->start - within, copy.size - done);
    const auto place = static_cast<size_t>(kernel::offset_of(shape, first + done));
    GW_CU(cuMemcpyAsync, address_of(copy.to) + (packs ? done : place),
          address_of(copy.from) + (packs ? place : done), size, stream.handle.get());
    done += size;
  }
  return signal(stream);
}

Event Copier::signal(Stream& stream) {
  GW_CU(cuStreamWriteValue32, stream.handle.get(), address_of(stream.flag), stream.issued + 1, 0);
  return {&stream.timeline, ++stream.issued};
}

template <class Many>
void Copier::launch(Waiting<Many>& waiting) {
  Many& batch = waiting.batch;
  if (batch.count == 0) return;
  Stream& stream = streams_[waiting.name];
  if (batch.count == 1 && waiting.name == kSmall && crosses_pcie(latest_plain_)) {
    copy_by_engine(stream, latest_plain_);  // Alone, it ends 2 to 3 us before a kernel would.
  } else {
    // A batch of one starts as a longer one does.
    launch(stream, batch.count == 1 ? waiting.one : waiting.many, waiting.blocks, batch.completion);
  }
  batch.count = 0;
  batch.completion.leaves_gpu = false;
  waiting.blocks = 0;
}

void Copier::launch(Stream& stream, CUfunction function, uint32_t blocks,
                    kernel::CompletionFlag& completion) {
  completion = {stream.finished_blocks, reinterpret_cast<uint32_t*>(stream.flag), stream.issued + 1,
                completion.leaves_gpu};
  void* arguments = &completion;
  const ContextScope scope{life_.get()};
  GW_CU(cuLaunchKernel, function, blocks, 1, 1, kernel::kThreads, 1, 1, 0, stream.handle.get(),
        &arguments, nullptr);
  ++stream.issued;
  ++counters_.kernels;
}

Event Copier::reduce(kernel::Reduce reduce) {
  const std::lock_guard lock{mutex_};
  throw_if_failed();
  kernel::Order order =
      order_for(kernel::Order::reduction, reduce.completion.leaves_gpu, kernel::blocks_for(reduce));
  order.reduce = reduce;
  if (const auto event = try_resident(order, reduce.size)) return *event;
  Stream& stream = streams_[kReduce];
  launch(stream, reduce_, kernel::blocks_for(reduce), reduce.completion);
  if (resident_) resident_->on_return();
  return {&stream.timeline, stream.issued};
}

/// A stream that has faulted never writes its flag, so a wait on it must be ended from here.
void Copier::look_for_faults() {
  for (const Stream& stream : streams_) {
    if (stream.flag->load(std::memory_order_acquire) == stream.issued) continue;
    if (!life_.alive()) {
      throw Error{GPUWIRE_ERR_CUDA, "the CUDA context was destroyed during a transfer."};
    }
    life_.run([&] {
      const CUresult result = driver().cuStreamQuery(stream.handle.get());
      if (result != CUDA_ERROR_NOT_READY) check_cuda(result, "a copy on the GPU");
    });
  }
}

}  // namespace gw
