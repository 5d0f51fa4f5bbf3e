// Buffers in one huge allocation move as those in a small one do.
#include "doubles/hca/controls.hpp"
#include "dual/cuda_program.hpp"
#include "tools/common/pattern.hpp"

namespace gw::test {
namespace {

constexpr size_t kArenaSize = 12 * GiB;

/// Collective. The ranks may share a GPU.
bool arenas_fit() {
  return sum_over_ranks(runtime::free_gpu_memory() < 2 * kArenaSize + GiB ? 1 : 0) == 0;
}

class Arena : public DualTest {
 protected:
  /// Passes each of the buffers twice. None may be copied, and the second round registers nothing.
  void expect_in_place(size_t buffers, uint64_t most_registrations) {
    Block small{kDevice, 32 * KiB};
    ASSERT_TRUE(messenger_.warm_up(small, gpu_path()));
    const Owned arena = runtime::allocate(kDevice, kArenaSize);
    const auto counts = [&] {
      return std::array{messenger_.messages_on(gpu_path()), messenger_.counter("gpu_memory"),
                        messenger_.counter("staged_bytes")};
    };
    for (const uint64_t most : {most_registrations, uint64_t{0}}) {
      auto wanted = counts();
      wanted.front() += buffers;
      const uint64_t before = messenger_.counter("registrations");
      for (size_t i = 0; i < buffers; ++i) {
        const Range range{arena.get() + i * (kArenaSize / buffers), small.size()};
        const uint64_t seed = next_seed();
        tools::fill_pattern(range, seed + rank());
        transfer(messenger_, range);
        ASSERT_FALSE(tools::first_mismatch(range, seed));
      }
      EXPECT_EQ(counts(), wanted);
      EXPECT_LE(messenger_.counter("registrations") - before, most);
    }
    barrier();
  }

  void TearDown() override {
    EXPECT_TRUE(eventually([&] {
      return messenger_.counter("cached_ranges") + messenger_.counter("peer_mappings") == 0;
    }));
  }
};
INSTANTIATE_FOR_BOTH_APIS(Arena);

TEST_P(Arena, MoreBuffersThanTheCacheHasEntriesNeedFewRegistrationsAndNoCopy) {
  if (!arenas_fit()) GTEST_SKIP() << "needs a larger GPU";
  expect_in_place(600, 32);
}

using ArenaBehindSmallBar = Arena;
INSTANTIATE_FOR_BOTH_APIS(ArenaBehindSmallBar);

TEST_P(ArenaBehindSmallBar, IsRegisteredBufferByBuffer) {
  soft_hca::controls()->bar1 = 256 * MiB;
  expect_in_place(48, 48);
}

TEST(ArenaInNode, ACollectiveReadsItInPlace) {
  if (!arenas_fit()) GTEST_SKIP() << "needs a larger GPU";
  constexpr int kCount = 1000;
  Owned arena = runtime::allocate(kDevice, kArenaSize);
  std::byte* const out = arena.get() + kArenaSize - GiB;
  std::vector<int> values(kCount, rank() + 1);
  runtime::copy(arena.get(), values.data(), sizeof(int) * kCount);
  const uint64_t before = counter("kernels") + counter("resident_orders");
  MPI_Allreduce(arena.get(), out, kCount, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  EXPECT_EQ(sum_over_ranks(counter("kernels") + counter("resident_orders") - before), 1);
  runtime::copy(values.data(), out, sizeof(int) * kCount);
  EXPECT_TRUE(values == std::vector<int>(kCount, 3));
  arena.reset();
  EXPECT_TRUE(eventually([] { return counter("cached_ranges") + counter("peer_mappings") == 0; }));
}

}  // namespace
}  // namespace gw::test
