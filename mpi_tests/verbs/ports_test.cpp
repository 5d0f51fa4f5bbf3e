// Which ports the verbs transport takes, how it addresses them, and what it does when they fail.
#include <sched.h>
#include <sys/sysinfo.h>

#include <gpuwire/stream.hpp>

#include "support/stream.hpp"
#include "tools/common/pattern.hpp"
#include "verbs/hca_fixture.hpp"

namespace gw::test {
namespace {

using Used = std::vector<bool>;

class Ports : public Hca {
 protected:
  /// Rank 0 sends. Returns the route, and the sender's ports that carried the bytes.
  static std::pair<std::string, Used> send(const gpuwire::Context& context, size_t size,
                                           gpuwire_memory kind = kDevice) {
    devices_used();
    barrier();
    const std::string route = move(context, size, kind);
    Used used = devices_used();
    for (auto&& port : used) port = sum_over_ranks(rank() == 0 && port ? 1 : 0) > 0;
    return {route, used};
  }
  static std::pair<std::string, Used> took(const char* route, const Used& used) {
    return {route, used};
  }

  /// What this rank prints meanwhile.
  static std::string warnings_of(const std::function<void()>& step) {
    testing::internal::CaptureStderr();
    step();
    return testing::internal::GetCapturedStderr();
  }

  static void write(const std::string& file, const std::string& text) {
    const fs::path path = fs::path{hca().sysfs} / file;
    fs::create_directories(path.parent_path());
    std::ofstream{path} << text << '\n';
  }

  static void plug_on_one_host_bridge() {
    plug_gpu("pci0000:00/0000:00:01.0/0000:01:00.0");
    plug_hca(0, "pci0000:00/0000:00:02.0/0000:02:00.0", 0);
  }

  /// The GPU shares a switch with the first HCA, and only a NUMA node with the second.
  static void plug_near_and_far() {
    hca().devices = 2;
    plug_gpu("pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:00.0/0000:03:00.0");
    plug_hca(0, "pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:01.0/0000:04:00.0", 0);
    plug_hca(1, "pci0000:40/0000:40:01.0/0000:41:00.0", 0);
  }
};

TEST_F(Ports, ThoseOfAnotherSubnetOrPartitionArePassedOver) {
  hca().devices = 2;
  hca().device[1].prefix += 1;
  EXPECT_EQ(send(open(), 100 * KiB), took("rdma/verbs", {false, true}));
  hca().device[1] = {.pkeys = {0x8005}};
  EXPECT_EQ(send(open(), 100 * KiB), took("rdma/verbs", {false, true}));
}

TEST_F(Ports, WithoutACommonPartitionTheMpiServesUntilOneIsNamed) {
  hca().device[0].pkeys = {static_cast<uint16_t>(0x8001 + rank()), 0x0010, 0x8010};
  EXPECT_EQ(move(open(), 1 * MiB), "pinned/mpi");
  for (const char* variable : {"GPUWIRE_PKEY", "UCX_IB_PKEY"}) {
    EXPECT_EQ(move(open({{variable, "0x10"}}), 1 * MiB), "rdma/verbs");
    EXPECT_EQ(hca().pkey, 0x8010);
  }
  EXPECT_TRUE(fails(GPUWIRE_ERR_SETTING, "not in partition 0x8002. Check GPUWIRE_PKEY", [] {
    open({{"GPUWIRE_PKEY", "0x8002"}});
  }));
}

TEST_F(Ports, APairThatStaysSilentIsPassedOverOnce) {
  hca().devices = 2;
  hca().device[1].fabric = 1;
  const gpuwire::Context context = open({{"GPUWIRE_LINK_TIMEOUT", "3600"}});
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(send(context, 100 * KiB), took("rdma/verbs", {false, true}));
    EXPECT_EQ(context.counter("queue_pairs"), 1);
  }
}

TEST_F(Ports, AGpuThatIsTooFarFromTheCommonRailTakesPinned) {
  hca().devices = 2;
  hca().device[1].prefix += 1;
  plug_gpu("pci0000:00/0000:00:01.0/0000:01:00.0");
  plug_hca(rank(), "pci0000:00/0000:00:02.0/0000:02:00.0", 0);
  plug_hca(1 - rank(), "pci0000:80/0000:80:01.0/0000:81:00.0", 1);
  const gpuwire::Context context = open();
  for (int round = 0; round < 2; ++round) EXPECT_EQ(move(context, 1 * MiB), "pinned/verbs");
  EXPECT_EQ(move(context, 1 * MiB, GPUWIRE_MEMORY_POOL), "pinned/verbs");
  EXPECT_EQ(move(open(), 1 * MiB, GPUWIRE_MEMORY_POOL), "pinned/verbs");
  EXPECT_EQ(move(open({{"GPUWIRE_GPUDIRECT_DISTANCE", "SYS"}}), 1 * MiB), "rdma/verbs");
}

TEST_F(Ports, APlanOnIsolatedRailsKnowsItsPathAndRegistersNothingWhileItRuns) {
  emulated::gpu_controls()->orders_remote_writes = true;
  hca().devices = 2;
  hca().device[1].prefix = hca().device[0].prefix + 1;
  plug_gpu("pci0000:00/0000:00:01.0/0000:01:00.0");
  plug_hca(rank(), "pci0000:00/0000:00:02.0/0000:02:00.0", 0);
  plug_hca(1 - rank(), "pci0000:80/0000:80:01.0/0000:81:00.0", 1);
  for (const std::string route : {"rdma/verbs", "pinned/verbs", "pinned/mpi"}) {
    const gpuwire::Context context =
        open({{"GPUWIRE_GPUDIRECT_DISTANCE", route == "rdma/verbs" ? "sys" : "socket"},
              {"GPUWIRE_HCA", route == "pinned/mpi" ? cat("soft_", rank()) : "auto"}});
    Block out{kDevice, 100 * KiB};
    const Block in{kDevice, out.size()};
    const int peer = 1 - rank();
    const gpuwire::Plan plan{context,
                             {{GPUWIRE_SEND, peer, out.fill(rank()).data(), out.size(), MPI_BYTE},
                              {GPUWIRE_RECEIVE, peer, in.data(), in.size(), MPI_BYTE}}};
    EXPECT_EQ(route_name(plan.route(peer)), route);
    const int registrations = hca().gpu_registrations;
    const Stream stream;
    plan.start(stream);
    plan.finish(stream);
    stream.synchronize();
    plan.check();
    EXPECT_TRUE(in.holds(peer));
    EXPECT_EQ(hca().gpu_registrations, registrations);
    barrier();
  }
}

TEST_F(Ports, AListFiltersAndNearnessChooses) {
  plug_near_and_far();
  EXPECT_EQ(send(open({{"GPUWIRE_HCA", "soft_1,soft_0"}, {"GPUWIRE_GPUDIRECT_DISTANCE", "pix"}}),
                 3 * MiB),
            took("rdma/verbs", {true, false}));
  for (const Environment& settings : {Environment{{"GPUWIRE_HCA", "^soft_0"}},
                                      Environment{{"UCX_NET_DEVICES", "soft_1:1,eth0"}}}) {
    EXPECT_EQ(send(open(settings), 3 * MiB), took("rdma/verbs", {false, true}));
  }
  EXPECT_EQ(move(open({{"GPUWIRE_HCA", "soft_1"}, {"GPUWIRE_GPUDIRECT_DISTANCE", "phb"}}), 1 * MiB),
            "pinned/verbs");
  EXPECT_EQ(move(open({{"GPUWIRE_GPUDIRECT_DISTANCE", "off"}}), 1 * MiB), "pinned/verbs");
  EXPECT_EQ(move(open({{"UCX_NET_DEVICES", "eth0"}}), 1 * MiB), "rdma/verbs");
}

TEST_F(Ports, AQuickRouteThroughTheCpuIsTimedAndTaken) {
  plug_on_one_host_bridge();
  EXPECT_EQ(move(open(), 100 * KiB), "rdma/verbs");
  EXPECT_GE(hca().bytes_out_of_gpu, 3 * MiB);
}

TEST_F(Ports, ASlowRouteThroughTheCpuIsNotTakenUnasked) {
  plug_on_one_host_bridge();
  hca().slow_gpu_reads = true;
  const std::string warnings =
      warnings_of([] { EXPECT_EQ(move(open(), 100 * KiB), "pinned/verbs"); });
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "less than half the rate", warnings);
  EXPECT_EQ(move(open({{"GPUWIRE_GPUDIRECT_DISTANCE", "phb"}}), 100 * KiB), "rdma/verbs");
}

TEST_F(Ports, HostMemoryTakesThoseNearItsRank) {
  hca().devices = 3;
  for (int i = 0; i < 3; ++i) plug_hca(i, cat("pci0000:", i, "0/0000:", i, "0:01.0"), i);
  for (int cpu = 0; cpu < CPU_SETSIZE && cpu < get_nprocs_conf(); ++cpu)
    write(cat("devices/system/node/node2/cpu", cpu), "");
  EXPECT_EQ(send(open(), 3 * MiB, kPageable), took("host/verbs", {false, false, true}));
}

TEST_F(Ports, ASlowEthernetPortIsNotChosenForBeingNearer) {
  hca().devices = 2;
  hca().device[0].roce = true;
  plug_gpu("pci0000:00/0000:00:01.0/0000:01:00.0");
  plug_hca(0, "pci0000:00/0000:00:02.0/0000:02:00.0", 0);
  plug_hca(1, "pci0000:40/0000:40:01.0/0000:41:00.0", 0);
  write("class/infiniband/soft_0/ports/1/rate", "25 Gb/sec (1X EDR)");
  write("class/infiniband/soft_1/ports/1/rate", "200 Gb/sec (4X HDR)");
  const gpuwire::Context context = open();
  move(context, 100 * KiB);
  EXPECT_EQ(send(context, 3 * MiB), took("rdma/verbs", {false, true}));
}

TEST_F(Ports, RoceTakesTheSitesClassAndLevel) {
  hca().device[0].roce = true;
  const auto class_and_level = [](const Environment& settings) {
    EXPECT_EQ(move(open(settings), 100 * KiB), "rdma/verbs");
    return std::pair{hca().traffic_class.load(), hca().service_level.load()};
  };
  EXPECT_EQ(class_and_level({}), std::pair(106, 0));
  write("class/infiniband/soft_0/tc/1/traffic_class", "Global tclass=162");
  EXPECT_EQ(class_and_level({{"UCX_IB_SL", "5"}}), std::pair(162, 5));
  EXPECT_EQ(class_and_level({{"UCX_IB_TRAFFIC_CLASS", "96"}, {"GPUWIRE_SERVICE_LEVEL", "3"}}),
            std::pair(96, 3));
  EXPECT_EQ(class_and_level({{"UCX_IB_TRAFFIC_CLASS", "96"}, {"GPUWIRE_TRAFFIC_CLASS", "0"}}),
            std::pair(0, 0));
}

TEST_F(Ports, RoceFindsAVlanOfThisNamespaceThatBothEndsHave) {
  for (const std::vector<int>& others :
       {std::vector{-9, 30, 20}, {30, 40}, {10, 30}, {5, 10, 30}}) {
    hca().device[0] = {.roce = true, .vlans = rank() == 0 ? std::vector{-9, 20, 30} : others};
    EXPECT_EQ(move(open(), 100 * KiB), "rdma/verbs") << testing::PrintToString(others);
  }
}

TEST_F(Ports, AGidThatLeadsNowhereLeavesTheMpi) {
  hca().device[0].roce = true;
  EXPECT_EQ(move(open({{"GPUWIRE_GID_INDEX", "1"}}), 1 * MiB, kPageable), "host/mpi");
  EXPECT_TRUE(fails(GPUWIRE_ERR_SETTING, "no GID at index 9", [] {
    open({{"GPUWIRE_GID_INDEX", "9"}});
  }));
}

TEST_F(Ports, ABadKeyDoesNotLeaveTheJobToEthernet) {
  hca().devices = 2;
  hca().device[1].roce = true;
  EXPECT_TRUE(fails(GPUWIRE_ERR_SETTING, "soft_0:1: it is not in partition 0x9", [] {
    open({{"GPUWIRE_PKEY", "9"}});
  }));
  EXPECT_EQ(send(open({{"GPUWIRE_PKEY", "9"}, {"GPUWIRE_HCA", "soft_1"}}), 1 * MiB),
            took("rdma/verbs", {false, true}));
}

TEST_F(Ports, WithoutComputePortsInfiniBandComesBeforeEthernet) {
  plug_near_and_far();
  hca().devices = 3;
  hca().device[2].roce = true;
  plug_hca(2, "pci0000:40/0000:40:02.0/0000:42:00.0", 0);
  hca().ports_down = 1;
  EXPECT_EQ(send(open(), 3 * MiB).second, (Used{false, true, false}));
}

TEST_F(Ports, AListMayBothChooseAndBan) {
  plug_near_and_far();
  EXPECT_EQ(send(open({{"GPUWIRE_HCA", "soft_1,^soft_0"}}), 1 * MiB).second, (Used{false, true}));
}

TEST_F(Ports, ASlowNeighbourLookupIsRetried) {
  hca().device[0].roce = true;
  hca().slow_lookups = 3;
  EXPECT_EQ(move(open({{"GPUWIRE_LINK_TIMEOUT", "60"}}), 100 * KiB), "rdma/verbs");
  EXPECT_LT(hca().slow_lookups, 0);
  hca().slow_lookups = INT_MAX;
  EXPECT_EQ(move(open({{"GPUWIRE_LINK_TIMEOUT", "1"}}), 100 * KiB, kPageable), "host/mpi");
}

TEST_F(Ports, EachMemberOfABondGetsAQueuePair) {
  hca().device[0].roce = true;
  write("class/infiniband/soft_0/ports/1/gid_attrs/ndevs/3", "bond0.20");
  write("class/net/bond0.20/lower_bond0/bonding/slaves", "eth0 eth1");
  const gpuwire::Context context = open();
  EXPECT_EQ(move(context, 3 * MiB), "rdma/verbs");
  EXPECT_EQ(context.counter("queue_pairs"), 2);
}

TEST_F(Ports, BulkWritesOnInfiniBandCarryNoImmediate) {
  EXPECT_EQ(move(open({{"GPUWIRE_PATH", "pinned"}}), 3 * MiB), "pinned/verbs");
  EXPECT_EQ(hca().writes > 0, rank() == 0);
  EXPECT_EQ(hca().longest_write_with_immediate, 0);
}

TEST_F(Ports, AnArenaIsRegisteredOnceWithEachHca) {
  constexpr size_t kArena = 40 * GiB;

  hca().devices = 2;
  hca().bar1 = 128 * GiB;
  const gpuwire::Context context = open();
  move(context, 1 * MiB);
  const int before = hca().gpu_registrations;
  const Owned arena = runtime::allocate(kDevice, kArena);
  for (size_t offset = 0; offset < kArena; offset += 512 * MiB) {
    const Range range{arena.get() + offset, 32 * KiB};
    tools::fill_pattern(range, offset + rank());
    const auto status = rank() == 0 ? context.send(range.data, range.size, 1)
                                    : context.recv(range.data, range.size, 0);
    EXPECT_EQ(route_name(status.route), "rdma/verbs");
    EXPECT_FALSE(tools::first_mismatch(range, offset));
  }
  EXPECT_EQ(hca().gpu_registrations - before, 2);
}

/// The near rail of one rank fails, in each way that a rail can.
class DyingRail : public Ports, public testing::WithParamInterface<std::tuple<int, int>> {
 protected:
  static void kill() {
    barrier();
    const auto [victim, way] = GetParam();
    if (rank() == victim)
      *std::array{&hca().ports_down, &hca().ports_cut_off, &hca().devices_failed}[way] = 1;
    barrier();
  }
};
INSTANTIATE_TEST_SUITE_P(Ports, DyingRail,
                         testing::Values(std::tuple{0, 0}, std::tuple{1, 0}, std::tuple{1, 1},
                                         std::tuple{1, 2}));

TEST_P(DyingRail, AReadIsRepeatedAndLaterMessagesTakeTheOther) {
  plug_near_and_far();
  const gpuwire::Context context = open({{"GPUWIRE_LINK_TIMEOUT", "3"}});
  Block block{kDevice, 1 * MiB};
  move(context, block);
  kill();
  EXPECT_EQ(move(context, block), "rdma/verbs");
  const auto [route, used] = send(context, 2 * MiB);
  EXPECT_EQ(route, "rdma/verbs");
  EXPECT_TRUE(std::get<0>(GetParam()) != 0 || used == (Used{false, true}));
  move(context, 8);
  EXPECT_EQ(move(context, 1 * MiB, kPageable), "host/verbs");
}

TEST_F(Ports, AControlMessageOnARailThatDiesIsRepeated) {
  plug_near_and_far();
  const gpuwire::Context context = open({{"GPUWIRE_PATH", "pinned"}});
  // Until the receiver's ring is connected, the MPI carries its control messages.
  const auto receiver_sends_on_the_rail = [&] {
    const size_t before = hca().sends;
    move(context, 100 * KiB);
    return sum_over_ranks(rank() == 1 && hca().sends > before ? 1 : 0) > 0;
  };
  move(context, 100 * KiB);
  while (!receiver_sends_on_the_rail()) {
  }
  hca().ports_cut_off = 1;
  EXPECT_EQ(send(context, 100 * KiB), took("pinned/verbs", {false, true}));
}

TEST_F(Ports, AWriteOnARailThatDiesFailsAtBothEnds) {
  plug_near_and_far();
  const gpuwire::Context context =
      open({{"GPUWIRE_PATH", "pinned"}, {"GPUWIRE_CHUNK_SIZE", "16M"}});
  move(context, 100 * KiB);
  const Block block{kDevice, 64 * MiB};
  EXPECT_TRUE(fails(GPUWIRE_ERR_NETWORK, "soft_0:1", [&] {
    const size_t before = hca().writes;
    gpuwire::Request request = rank() == 0 ? context.isend(block.data(), block.size(), 1)
                                           : context.irecv(block.data(), block.size(), 0);
    while (rank() == 0 && hca().writes == before) request.test();
    if (rank() == 0) hca().ports_cut_off = 1;
    request.wait();
  }));
  EXPECT_EQ(send(context, 100 * KiB), took("pinned/verbs", {false, true}));
}

TEST_P(DyingRail, ASmallMessageIsRepeated) {
  plug_near_and_far();
  const gpuwire::Context context = open({{"GPUWIRE_LINK_TIMEOUT", "3"}});
  move(context, 1 * MiB);  // The ring is on the first rail that is used.
  Block block{kDevice, 10 * KiB};
  while (sum_over_ranks(move(context, block) == "rdma/verbs" ? 0 : 1) > 0) {
  }
  kill();
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(move(context, block).starts_with("eager"));
  EXPECT_EQ(move(context, 1 * MiB), "rdma/verbs");
}

TEST_P(DyingRail, ASmallMessageThatHasComeNeedsNoLoopback) {
  plug_near_and_far();
  const gpuwire::Context context = open({{"GPUWIRE_LINK_TIMEOUT", "3"}});
  Block block{kDevice, 8};
  while (sum_over_ranks(move(context, block) == "rdma/verbs" ? 0 : 1) > 0) {
  }
  block.fill(rank());
  if (rank() == 0) context.send(block.data(), block.size(), 1);
  kill();
  if (rank() == 1) context.recv(block.data(), block.size(), 0);
  EXPECT_TRUE(block.holds(0));
  barrier();
}

TEST_F(Ports, ARailThatWasMendedServesWhenTheOtherDies) {
  plug_near_and_far();
  const gpuwire::Context context = open({{"GPUWIRE_LINK_TIMEOUT", "3"}});
  move(context, 1 * MiB);
  for (const unsigned dead : {1, 2}) {
    barrier();
    hca().ports_cut_off = dead;
    EXPECT_EQ(send(context, 1 * MiB), took("rdma/verbs", {dead == 2, dead == 1}));
  }
}

TEST_F(Ports, APeerIsLostWhenAllRailsDie) {
  hca().devices = 2;
  const gpuwire::Context context = open({{"GPUWIRE_LINK_TIMEOUT", "1"}});
  Block block{kDevice, 100 * KiB};
  move(context, block);
  barrier();
  hca().link_down = rank() == 0;
  EXPECT_TRUE(fails(GPUWIRE_ERR_NETWORK, "failed",
                    [&] { context.recv(block.data(), block.size(), 1 - rank()); }));
}

}  // namespace
}  // namespace gw::test
