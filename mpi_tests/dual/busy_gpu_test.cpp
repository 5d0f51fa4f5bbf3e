// After the first message, no call waits for work of the program's that it has nothing to do with.
#include "core/progress.hpp"
#include "dual/cuda_program.hpp"
#include "tools/common/pattern.hpp"

namespace gw::test {
namespace {

class BusyGpu : public DualTest {
 protected:
  void SetUp() override { ASSERT_TRUE(messenger_.warm_up(first_, gpu_path())); }

 private:
  Block first_{kDevice, 1 * MiB};
};
INSTANTIATE_FOR_BOTH_APIS(BusyGpu);

/// Keeps a stream busy during the calls, and gives up if they seem to wait for that.
testing::AssertionResult return_beside_a_kernel(const std::function<void()>& calls) {
  static std::byte* const word = runtime::allocate(GPUWIRE_MEMORY_PINNED, 4).release();
  const std::atomic_ref released{*reinterpret_cast<uint32_t*>(word)};
  released = 0;
  const Stream stream;
  // Under a lock, so that the progress thread is not between seeing an idle GPU and freeing.
  bool started = false;
  for_each_worker([&](Worker&) {
    if (std::exchange(started, true)) return;
    GW_CU(cuStreamWaitValue32, stream, address_of(word), 1, CU_STREAM_WAIT_VALUE_GEQ);
  });
  EXPECT_TRUE(started);
  std::atomic<bool> returned{false};
  bool in_time = false;
  std::jthread watchdog{[&] {
    in_time = comes_true([&] { return returned.load(); });
    released = 1;
  }};
  calls();
  returned = true;
  watchdog.join();
  stream.synchronize();
  return in_time ? testing::AssertionSuccess() : testing::AssertionFailure() << "a call waited";
}

TEST_P(BusyGpu, DatatypesComeAndGoAndTheMemoryOfTheirTablesReturns) {
  Block block{kDevice, IrregularType::kExtent};
  // Otherwise the timing of these small messages would decide when the receiver's slab is made.
  transfer(messenger_, Block{GPUWIRE_MEMORY_POOL, 1 * MiB}.range());
  size_t free_after_first = 0;
  for (int shift = 0; shift < 4; ++shift) {
    block.fill(rank());
    EXPECT_TRUE(return_beside_a_kernel([&] { IrregularType{shift}.pass(messenger_, block); }));
    EXPECT_TRUE(IrregularType{shift}.arrived(block, 0));
    if (shift == 0) free_after_first = runtime::free_gpu_memory();
  }
  EXPECT_TRUE(eventually([&] { return runtime::free_gpu_memory() >= free_after_first; }));
}

TEST_P(BusyGpu, TheFirstSmallMessageAndTheFirstCollectivePass) {
  Block block{kDevice, 64};
  const Sum sum{kDevice};
  block.fill(rank());
  EXPECT_TRUE(return_beside_a_kernel([&] {
    transfer(messenger_, block.range());
    sum.reduce();
  }));
  EXPECT_TRUE(block.holds(0));
  EXPECT_TRUE(sum.is_right());
}

TEST_P(BusyGpu, OtherKindsOfMemoryAreUsedForTheFirstTime) {
  for (const gpuwire_memory kind : kGpuKinds) {
    Block block{kind, 1 * MiB};
    block.fill(rank());
    EXPECT_TRUE(return_beside_a_kernel([&] { transfer(messenger_, block.range()); }));
    EXPECT_TRUE(block.holds(0));
  }
}

using BusyFromTheStart = DualTest;
INSTANTIATE_TEST_SUITE_P(Plugin, BusyFromTheStart, testing::Values(Api::plugin),
                         testing::PrintToStringParamName());

TEST_P(BusyFromTheStart, TheFirstMessageDoesNotWaitToSetTheContextsFlag) {
  Block block{kDevice, 1 * MiB};
  block.fill(rank());
  EXPECT_TRUE(return_beside_a_kernel([&] { transfer(messenger_, block.range()); }));
  EXPECT_TRUE(block.holds(0));
}

using BusyNeighbour = BusyGpu;
INSTANTIATE_FOR_BOTH_APIS(BusyNeighbour);

TEST_P(BusyNeighbour, UnmapsFreedMemoryOnceItsKernelHasEnded) {
  for (const bool address_returns : {false, true}) {
    std::optional<Block> block{std::in_place, kDevice, 64 * MiB};
    Block other{kDevice, 1 * MiB};
    transfer(messenger_, block->range().part(0, other.size()));
    const std::byte* const address = block->data();
    const size_t free_while_mapped = runtime::free_gpu_memory();
    other.fill(rank());
    barrier();
    if (rank() == 0) {
      block.reset();
      if (address_returns) {
        tools::fill_pattern(block.emplace(kDevice, 16 * MiB).range().part(0, other.size()), 0);
        EXPECT_TRUE(block->data() == address || emulated::gpu_controls() == nullptr);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds{10});  // A sweep falls due.
    }
    const Range range =
        (rank() == 0 && address_returns ? *block : other).range().part(0, other.size());
    EXPECT_TRUE(return_beside_a_kernel([&] {
      for (int i = 0; i < 3; ++i) transfer(messenger_, range);
    }));
    EXPECT_TRUE(other.holds(0));
    EXPECT_TRUE(
        eventually([&] { return runtime::free_gpu_memory() >= free_while_mapped + 32 * MiB; }));
    const uint64_t before = messenger_.messages_on("ipc");
    transfer(messenger_, range);
    EXPECT_EQ(messenger_.messages_on("ipc"), before + 1);
  }
}

}  // namespace
}  // namespace gw::test
