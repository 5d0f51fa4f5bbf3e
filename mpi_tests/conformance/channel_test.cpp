// Channels on streams, over every setup.
#include "support/stream_fixture.hpp"
#include "tools/common/pattern.hpp"

namespace gw::test {
namespace {

using tools::fill_pattern;
using tools::first_mismatch;

TEST_P(Streams, APutLandsInThePeersBufferBeforeItsSignal) {
  constexpr size_t kHalf = 1 * MiB + 64;
  const Block buffer{kDevice, 2 * kHalf + rank(), 16};
  const gpuwire::Channel channel = ring_channel(buffer);
  EXPECT_EQ(route_name(channel.route(next())), gpu_route_to(next()));
  const Stream stream;
  for (const auto& [size, skew] : {std::pair<size_t, size_t>{1, 0},
                                   {8, 8},
                                   {4960, 0},
                                   {4961, 4},
                                   {70 * KiB + 3, 1},
                                   {1 * MiB, 0}}) {
    const size_t to = kHalf + skew;
    const Range after = buffer.range().part(to + size, 16);
    fill_pattern(buffer.range().part(0, size), size + rank());
    fill_pattern(after, 7);
    barrier();
    const size_t first = size / 32 * 16;
    channel.put(next(), to, 0, first, stream);
    channel.put_signal(next(), to + first, first, size - first, stream);
    channel.wait(previous(), 1, stream);
    stream.synchronize();
    channel.check();
    EXPECT_EQ(first_mismatch(buffer.range().part(to, size), size + previous()), std::nullopt);
    EXPECT_EQ(first_mismatch(after, 7), std::nullopt);
  }
}

TEST_P(Streams, PutsEndWhileTheirTargetIsNotWaiting) {
  constexpr size_t kPuts = 30;
  constexpr size_t kSize = 3000;
  Block buffer{kDevice, kPuts * kSize};
  const gpuwire::Channel channel = ring_channel(buffer.fill(rank()));
  const Stream stream;
  for (size_t i = 0; rank() == 0 && i < kPuts; ++i)
    channel.put_signal(1, i * kSize, i * kSize, kSize, stream);
  stream.synchronize();
  if (rank() == 0) buffer.fill(99);  // The source is free again.
  barrier();
  if (rank() == 1) {
    channel.wait(0, 1, stream);
    channel.wait(0, kPuts - 1, stream);
  }
  stream.synchronize();
  channel.check();
  EXPECT_TRUE(buffer.holds(rank() == 0 ? 99 : rank() == 1 ? 0 : rank()));
}

TEST_P(Streams, AChannelToItselfToNobodyAndOnPoolMemory) {
  const Block buffer{GPUWIRE_MEMORY_POOL, 3000};
  fill_pattern(buffer.range().part(0, 1000), rank());
  const gpuwire::Channel channel{
      context(), {rank(), MPI_PROC_NULL, previous(), next()}, buffer.data(), buffer.size()};
  const Stream stream;
  channel.put_signal(MPI_PROC_NULL, 0, 0, 1000, stream);
  channel.wait(MPI_PROC_NULL, 1, stream);
  channel.put_signal(rank(), 1000, 0, 1000, stream);
  channel.wait(rank(), 1, stream);
  channel.put_signal(next(), 2000, 1000, 1000, stream);
  channel.wait(previous(), 1, stream);
  stream.synchronize();
  channel.check();
  EXPECT_EQ(first_mismatch(buffer.range().part(2000, 1000), previous()), std::nullopt);
  EXPECT_EQ(channel.route(next()).path, GPUWIRE_PATH_PINNED);
}

TEST_P(Streams, APutOutsideABufferIsRefusedAndWritesNothing) {
  Block buffer{kDevice, rank() == 1 ? size_t{100} : 200};
  const gpuwire::Channel channel = ring_channel(buffer.fill(rank()));
  const Stream stream;
  for (const auto& [to, from, size] : std::vector<std::array<size_t, 3>>{
           {0, 0, 101}, {100, 0, 1}, {0, 200, 1}, {SIZE_MAX, 0, 2}, {1, 1, SIZE_MAX}}) {
    if (rank() != 0) continue;
    EXPECT_TRUE(fails(
        GPUWIRE_ERR_ARGUMENT, "200 bytes here and 100 on rank 1",
        [&, to = to, from = from, size = size] { channel.put_signal(1, to, from, size, stream); }));
  }
  EXPECT_TRUE(fails(GPUWIRE_ERR_ARGUMENT, "not a peer", [&] { channel.wait(rank(), 1, stream); }));
  channel.put_signal(next(), 0, 0, 0, stream);  // The channel still works.
  channel.wait(previous(), 1, stream);
  stream.synchronize();
  channel.check();
  EXPECT_TRUE(buffer.holds(rank()));
}

TEST_P(Streams, ChannelsThatDisagreeFailOnAllRanks) {
  const Block buffer{kDevice, 100};
  EXPECT_TRUE(
      fails(GPUWIRE_ERR_ARGUMENT, "rank 0: the channels disagree: this rank names rank 1", [&] {
        const gpuwire::Channel channel{
            context(), {rank() == 0 ? 1 : MPI_PROC_NULL}, buffer.data(), 100};
      }));
  EXPECT_TRUE(fails(GPUWIRE_ERR_ARGUMENT, "rank 1: the buffer is pageable", [&] {
    ring_channel(Block{rank() == 1 ? kPageable : kDevice, 100});
  }));
}

}  // namespace
}  // namespace gw::test
