// Channels from inside kernels, over every setup. The emulated GPU cannot run these.
#include "conformance/device_kernels.hpp"
#include "support/stream_fixture.hpp"
#include "tools/common/pattern.hpp"

namespace gw::test {
namespace {

class InKernels : public Streams {
 protected:
  void SetUp() override {
    load_device_kernels();
    Streams::SetUp();
  }

  /// `adjust` may change the handles.
  void expect_ring(
      unsigned groups, size_t part, bool by_blocks,
      const std::function<void(gpuwire_device_channel&)>& adjust = [](auto&) {}) {
    constexpr int kSteps = 5;
    const Block buffer{kDevice, 2 * part * groups};
    const Range out = buffer.range().part(0, buffer.size() / 2);
    tools::fill_pattern(out, rank());
    const gpuwire::Channel channel = ring_channel(buffer);
    EXPECT_EQ(route_name(channel.route(next())), gpu_route_to(next()));
    RingSteps ring{channel.device(next()),
                   channel.device(previous()),
                   reinterpret_cast<char*>(buffer.data()),
                   part,
                   groups,
                   kSteps};
    adjust(ring.next);
    adjust(ring.previous);
    launch_ring(ring, by_blocks, stream_);
    stream_.synchronize();
    channel.check();
    EXPECT_EQ(tools::first_mismatch(out, behind(kSteps)), std::nullopt) << groups << " of " << part;
  }

  bool* result() const { return reinterpret_cast<bool*>(pinned_.get()); }

  const Stream stream_;
  const Owned pinned_ = runtime::allocate(GPUWIRE_MEMORY_PINNED, 1);
};

TEST_P(InKernels, ThreadsPutAndABlockWaits) {
  expect_ring(1, 24, false);
  expect_ring(40, 101, false);
}

TEST_P(InKernels, ManyBlocksPut) {
  expect_ring(3, 24 * KiB, true);
  expect_ring(50, 1001, true);
}

TEST_P(InKernels, TheSignalsBetweenTwoGpusWorkOnOneToo) {
  expect_ring(50, 96, true, [](gpuwire_device_channel& channel) {
    if (channel.path == GPUWIRE_DEVICE_SAME_GPU) channel.path = GPUWIRE_DEVICE_MAPPED;
  });
}

TEST_P(InKernels, AMappedPeerHasAPointer) {
  const Block buffer{kDevice, 1, 3};
  char byte = -1;
  runtime::copy(buffer.data(), &byte, 1);
  const gpuwire::Channel channel = ring_channel(buffer);
  launch_direct_store(channel.device(next()), static_cast<char>(rank()), result(), stream_);
  channel.wait(previous(), 1, stream_);
  stream_.synchronize();
  runtime::copy(&byte, buffer.data(), 1);
  EXPECT_EQ(*result(), gpu_route_to(next()) == "ipc/ipc");
  EXPECT_EQ(byte, *result() ? previous() : -1);
}

TEST_P(InKernels, APutOutsideTheBufferWritesNothingAndReleasesThePeers) {
  Block buffer{kDevice, 100};
  const gpuwire::Channel channel = ring_channel(buffer.fill(rank()));
  const gpuwire_device_channel handle = channel.device(rank() == 0 ? next() : previous());
  *result() = true;
  barrier();
  rank() == 0 ? launch_put(handle, 1, 100, result(), stream_)
              : launch_wait(handle, result(), stream_);
  stream_.synchronize();
  EXPECT_FALSE(*result());
  EXPECT_TRUE(fails(rank() == 0 ? GPUWIRE_ERR_ARGUMENT : GPUWIRE_ERR_PEER,
                    rank() == 0 ? "put to rank 1 lies outside a buffer" : "has failed",
                    [&] { channel.check(); }));
  EXPECT_TRUE(buffer.holds(rank()));
}

INSTANTIATE_FOR_ALL_SETUPS(InKernels);

}  // namespace
}  // namespace gw::test
