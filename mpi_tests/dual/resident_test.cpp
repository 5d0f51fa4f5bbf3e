// The resident kernel, through MPI_Pack and receives. The suite says when it is wanted.
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "plugin/plugin_support.hpp"
#include "support/stream.hpp"
#include "tools/common/tool.hpp"

namespace gw::test {
namespace {

using namespace std::chrono_literals;

void pack(const std::byte* from, std::byte* to, size_t size, MPI_Datatype type = MPI_BYTE) {
  int position = 0;
  const int count = type == MPI_BYTE ? static_cast<int>(size) : 1;
  EXPECT_EQ(MPI_Pack(from, count, type, to, static_cast<int>(size), &position, MPI_COMM_SELF),
            MPI_SUCCESS);
}

class Resident : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_GPU();
    // All ranks open their GPUs, and poll until they know whether they share them.
    Block block{kDevice, 8};
    for (int i = 0; i < 4; ++i) {
      std::this_thread::sleep_for(6ms);
      MPI_Bcast(block.data(), 8, MPI_BYTE, 0, MPI_COMM_WORLD);
    }
    const char* setting = std::getenv("GPUWIRE_RESIDENT_KERNEL");
    is_wanted_ = !tools::ranks_are_time_sliced(tools::pick_gpu()) && std::string{setting} == "on";
    before_ = counter("resident_orders");
  }
  void TearDown() override {
    if (!IsSkipped()) {
      EXPECT_EQ(counter("resident_orders") > before_, is_wanted_);
    }
  }

  /// Runs `body` while another thread gives the kernel no reason to leave.
  void while_it_stays(const std::function<void()>& body) const {
    Block from{kDevice, 64};
    const Block to{kDevice, 64};
    from.fill(5);
    {
      const std::jthread feeder{[&](const std::stop_token& stop) {
        select_own_gpu();
        do {
          pack(from.data(), to.data(), 64);
          // A time-sliced GPU would serve nobody else.
          if (!is_wanted_) std::this_thread::sleep_for(1ms);
        } while (!stop.stop_requested() || (is_wanted_ && counter("resident_orders") == before_));
      }};
      body();
    }
    EXPECT_TRUE(to.holds(5));
  }

  bool is_wanted_ = false;
  uint64_t before_ = 0;
};

TEST_F(Resident, SeesWhatTheProgramHasJustRewritten) {
  while_it_stays([] {
    for (const size_t size : {size_t{8}, 5 * KiB + 1, 100 * KiB, 512 * KiB}) {
      Block from{kDevice, size};
      const Block to{kDevice, size, 16};
      for (int round = 0; round < 20; ++round) {
        pack(from.fill(round).data(), to.data(), size);
        ASSERT_TRUE(to.holds(round)) << size;
      }
    }
  });
}

TEST_F(Resident, TakesAFewBytesFromTheHostWithTheirOrder) {
  while_it_stays([] {
    for (const size_t size : {1, 7, 8, 127, 128, 129}) {
      Block from{kPageable, size};
      const Block to{kDevice, size, 3};
      pack(from.fill(size).data(), to.data(), size);
      EXPECT_TRUE(to.holds(size)) << size;
    }
  });
}

TEST_F(Resident, StartsWhenAReceiveWaitsAndLeavesIfNothingComes) {
  const int partner = (rank() ^ 1) % ranks();
  Block out{kDevice, 4 * KiB};
  const Block in{kDevice, out.size()};
  out.fill(rank());
  GW_CU(cuCtxSynchronize);
  const uint64_t kernels = counter("kernels");
  MPI_Request request = MPI_REQUEST_NULL;
  int done = 0;
  MPI_Irecv(in.data(), 4 * KiB, MPI_BYTE, partner, 0, MPI_COMM_WORLD, &request);
  for (int i = 0; i < 3; ++i) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
  EXPECT_EQ(counter("kernels") - kernels, is_wanted_ ? 1 : 0);
  GW_CU(cuCtxSynchronize);
  barrier();
  MPI_Send(out.data(), 4 * KiB, MPI_BYTE, partner, 0, MPI_COMM_WORLD);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
  EXPECT_TRUE(in.holds(partner));
  while_it_stays([] {});
}

/// A send that is not claimed within microseconds goes through the host, so this has many tries.
TEST_F(Resident, KeepsSmallMessagesOfPoolAndManagedMemoryOnTheGpu) {
  const int partner = (rank() ^ 1) % ranks();
  for (const gpuwire_memory kind : {GPUWIRE_MEMORY_POOL, GPUWIRE_MEMORY_MANAGED}) {
    Block out{kind, 1001, 3};
    const Block in{kind, out.size(), 5};
    const uint64_t before = counter("ipc.received_messages");
    const auto any_stayed = [&] {
      return sum_over_ranks(counter("ipc.received_messages") - before) > 0;
    };
    for (int round = 0; round < (is_wanted_ ? 2000 : 20) && (round < 20 || !any_stayed());
         ++round) {
      out.fill(round + rank());
      barrier();
      MPI_Sendrecv(out.data(), 1001, MPI_BYTE, partner, 0, in.data(), 1001, MPI_BYTE, partner, 0,
                   MPI_COMM_WORLD, MPI_STATUS_IGNORE);
      EXPECT_TRUE(in.holds(round + partner));
    }
    EXPECT_EQ(any_stayed(), is_wanted_) << name_of(kind);
  }
  while_it_stays([] {});
}

TEST_F(Resident, LeavesAFewBytesOfPoolAndManagedMemoryToTheEagerPath) {
  if (ranks() == 1) GTEST_SKIP() << "needs two ranks";
  const int partner = rank() ^ 1;
  for (const gpuwire_memory kind : {GPUWIRE_MEMORY_POOL, GPUWIRE_MEMORY_MANAGED}) {
    Block out{kind, 128, 3};
    const Block in{kind, out.size(), 5};
    const uint64_t before = counter("eager.received_messages");
    for (int round = 0; round < 20; ++round) {
      out.fill(round + rank());
      barrier();
      MPI_Sendrecv(out.data(), 128, MPI_BYTE, partner, 0, in.data(), 128, MPI_BYTE, partner, 0,
                   MPI_COMM_WORLD, MPI_STATUS_IGNORE);
      EXPECT_TRUE(in.holds(round + partner));
    }
    EXPECT_EQ(counter("eager.received_messages") - before, 20U) << name_of(kind);
  }
  while_it_stays([] {});
}

TEST_F(Resident, PacksRandomTypes) {
  while_it_stays([] {
    for (uint64_t seed = 0; seed < 30; ++seed) {
      std::mt19937_64 random{seed};
      const Type type = random_type(random, 3);
      for (int round = 0; round < 2; ++round) {  // The first brings the type's table to the GPU.
        const TypedBlock from{kDevice, type, 1, seed + round};
        const std::vector<char> wanted = from.packed();
        const Block to{kDevice, wanted.size()};
        std::vector<char> got(wanted.size());
        pack(static_cast<std::byte*>(from.origin()), to.data(), to.size(), type);
        runtime::copy(got.data(), to.data(), to.size());
        EXPECT_TRUE(got == wanted) << seed;
      }
    }
  });
}

TEST_F(Resident, TakesAnOrderThatComesAsItLeaves) {
  const bool emulated = emulated::gpu_controls() != nullptr;
  const size_t orders = emulated || !is_wanted_ ? 500 : 20000;
  Block from{kDevice, 8 * orders};
  const Block to{kDevice, from.size()};
  from.fill(1);
  std::mt19937 random{1};
  for (size_t i = 0; i < orders; ++i) {
    pack(from.data() + 8 * i, to.data() + 8 * i, 8);
    const auto end =
        Clock::now() + std::chrono::nanoseconds{random() % (emulated ? 600'000 : 15'000)};
    while (Clock::now() < end) std::this_thread::yield();
  }
  EXPECT_TRUE(to.holds(1));
  while_it_stays([] {});
}

/// CUDA loads a module's kernel at its first use, and may wait for the whole GPU then.
TEST_F(Resident, LetsTheProgramLoadAndLaunchANewKernel) {
  if (emulated::gpu_controls() != nullptr) GTEST_SKIP() << "needs a real GPU";
  constexpr const char* kStoresSeven = R"(
      .version 7.0
      .target sm_70
      .address_size 64
      .entry store_seven(.param .u64 to) {
        .reg .u64 address;
        ld.param.u64 address, [to];
        st.u32 [address], 7;
      })";
  while_it_stays([&] {
    for (int round = 0; round < 5; ++round) {
      Block block{kDevice, sizeof(int)};
      void* to = block.fill(round).data();
      void* arguments = static_cast<void*>(&to);
      CUmodule module = nullptr;
      CUfunction kernel = nullptr;
      GW_CU(cuModuleLoadData, &module, kStoresSeven);
      GW_CU(cuModuleGetFunction, &kernel, module, "store_seven");
      GW_CU(cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, &arguments, nullptr);
      int stored = 0;
      runtime::copy(&stored, to, sizeof stored);
      EXPECT_EQ(stored, 7);
      GW_CU(cuModuleUnload, module);
    }
  });
}

TEST_F(Resident, LetsTheProgramFreeWaitMakeAGraphAndFork) {
  const SharedLibrary library{"libcuda.so.1"};
  GW_DECLARE_FUNCTION(cuStreamBeginCapture)
  GW_DECLARE_FUNCTION(cuStreamEndCapture)
  GW_BIND_FUNCTION(cuStreamBeginCapture)
  GW_BIND_FUNCTION(cuStreamEndCapture)
  while_it_stays([&] {
    const Stream stream;
    for (int round = 0; round < 5; ++round) {
      runtime::allocate(kDevice, 4 * MiB);
      GW_CU(cuCtxSynchronize);
      CUgraph graph = nullptr;
      EXPECT_EQ(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_SUCCESS);
      std::this_thread::sleep_for(3ms);
      ASSERT_EQ(cuStreamEndCapture(stream, &graph), CUDA_SUCCESS);
      GW_CU(cuGraphDestroy, graph);
    }
    const pid_t child = fork();
    if (child == 0) _exit(0);
    int status = -1;
    EXPECT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
  });
}

}  // namespace
}  // namespace gw::test
