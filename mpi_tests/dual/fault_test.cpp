// Faults between two nodes. A process keeps the results of its self-tests, and the plugin keeps
// its lost peers, so each of these tests needs a process of its own.
#include "doubles/gdrcopy/controls.hpp"
#include "doubles/hca/controls.hpp"
#include "dual/messenger.hpp"

namespace gw::test {
namespace {

/// Rank 1 waits for rank 0, whose link is down.
class LostPeer : public DualTest {
 protected:
  void expect_it_ends(const std::function<void()>& wait) {
    ASSERT_TRUE(messenger_.warm_up(block_));
    barrier();
    soft_hca::controls()->link_down = rank() == 0;
    // The first wait must notice the loss itself. The second starts after it.
    for (int i = 0; rank() == 1 && i < 2; ++i) {
      try {
        wait();
        ADD_FAILURE() << "the call succeeded";
      } catch (const std::runtime_error& error) {
        const char* cause = "the link from soft_0:1";
#ifdef MPICH  // It takes no text for a code of a predefined class, so only the log has the cause.
        if (GetParam() == Api::plugin) cause = "Other MPI error";
#endif
        EXPECT_PRED_FORMAT2(testing::IsSubstring, cause, error.what());
      }
    }
    barrier();
    soft_hca::controls()->link_down = false;
    EXPECT_TRUE(block_.holds(0, 0));
  }

  Block block_{kDevice, 1 * MiB};
};
INSTANTIATE_FOR_BOTH_APIS(LostPeer);

TEST_P(LostPeer, EndsARecvIntoGpuMemory) {
  expect_it_ends([&] { messenger_.recv(block_.range(), 0); });
}

TEST_P(LostPeer, EndsARecvIntoHostMemory) {
  const Block host{kPageable, 1 * MiB};
  expect_it_ends([&] { messenger_.recv(host.range(), 0); });
}

TEST_P(LostPeer, EndsAWait) {
  expect_it_ends([&] {
    auto pending = messenger_.irecv(block_.range(), 0);
    messenger_.wait(pending);
  });
}

TEST_P(LostPeer, EndsALargeSend) {
  expect_it_ends([&] { messenger_.send(block_.range(), 0); });
}

using LostPeerOfAProbe = LostPeer;
INSTANTIATE_TEST_SUITE_P(Only, LostPeerOfAProbe, testing::Values(Api::plugin),
                         testing::PrintToStringParamName());

TEST_P(LostPeerOfAProbe, EndsIt) {
  expect_it_ends([&] { messenger_.probe(0); });
}

/// The fault is at rank 1, the receiver.
class PassedOver : public DualTest {
 protected:
  /// The reason is given once in a process, whichever API meets the fault first.
  static void expect_reason(const std::string& reason, const std::function<void()>& work) {
    static std::string warnings;
    testing::internal::CaptureStderr();
    work();
    warnings += testing::internal::GetCapturedStderr();
    EXPECT_EQ(warnings.find(reason) != std::string::npos, rank() == 1) << warnings;
    EXPECT_EQ(warnings.find(reason), warnings.rfind(reason)) << warnings;
  }

  void expect_loopback(const std::string& reason) {
    expect_reason(reason, [&] { EXPECT_TRUE(messenger_.warm_up(small_)); });
    const auto counts = [&] { return std::pair{hca_.loopback_writes + 0, gdrcopy().writes + 0}; };
    auto wanted = counts();
    wanted.first += rank();
    messenger_.pass(small_);
    EXPECT_EQ(counts(), wanted);
  }

  static soft_gdrcopy::Controls& gdrcopy() { return *soft_gdrcopy::controls(); }

  soft_hca::Controls& hca_ = *soft_hca::controls();
  Block small_{kDevice, 1 * KiB, 3};
};
INSTANTIATE_FOR_BOTH_APIS(PassedOver);

TEST_P(PassedOver, GdrcopyThatCannotOpen) {
  gdrcopy().refuse_open = rank() == 1;
  expect_loopback("gdrcopy is passed over: gdr_open failed. Run 'modprobe gdrdrv'");
}

TEST_P(PassedOver, GdrcopyThatCannotPin) {
  gdrcopy().refuse_pinning = rank() == 1;
  expect_loopback("gdrcopy is passed over: its self-test failed: gdr_pin_buffer failed");
}

TEST_P(PassedOver, GdrcopyThatCanPinNoMore) {
  gdrcopy().reset();
  Block first{kDevice, 1 * KiB};
  ASSERT_TRUE(messenger_.warm_up(first));
  gdrcopy().reset();  // The self-tests are over.
  messenger_.pass(first);
  EXPECT_EQ(gdrcopy().writes, rank());
  gdrcopy().refuse_pinning = rank() == 1;
  expect_loopback("gdrcopy is passed over for a buffer: gdr_pin_buffer failed");
}

TEST_P(PassedOver, GdrcopyThatLosesWrites) {
  gdrcopy().lose_writes = rank() == 1;
  expect_loopback("gdrcopy is passed over: its self-test failed: wrong bytes came into GPU memory");
}

TEST_P(PassedOver, GdrcopyThatLosesReads) {
  gdrcopy().lose_reads = rank() == 1;
  expect_loopback(
      "gdrcopy is passed over: its self-test failed: wrong bytes came out of GPU memory");
}

TEST_P(PassedOver, LoopbackThatIsRefusedInTheSelfTest) {
  hca_.refuse_loopback = rank() == 1;
  expect_reason("the HCA refuses loopback", [&] {
    Block large{kDevice, 1 * MiB};
    EXPECT_TRUE(messenger_.warm_up(large, "pinned"));
    for (int i = 0; i < 20; ++i) messenger_.pass(small_);
  });
  if (rank() == 1) {
    EXPECT_EQ(messenger_.messages_on("eager"), 20);
    EXPECT_EQ(hca_.bytes_into_gpu, 0);
  }
}

TEST_P(PassedOver, LoopbackThatIsRefusedLater) {
  Block large{kDevice, 1 * MiB};
  ASSERT_TRUE(messenger_.warm_up(large));
  hca_.refuse_loopback = rank() == 1;
  const uint64_t before = messenger_.messages_on("rdma");
  expect_reason("loopback is passed over for a CUDA copy: ", [&] {
    for (int i = 0; i < 20; ++i) messenger_.pass(small_);
  });
  EXPECT_EQ(messenger_.messages_on("rdma") > before, rank() == 0);
  EXPECT_TRUE(messenger_.warm_up(large));
}

}  // namespace
}  // namespace gw::test
