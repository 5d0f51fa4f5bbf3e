// Two ranks: the bytes, their neighbours and the route, over every setup and kind of memory.
#include <thread>

#include "support/setups.hpp"

namespace gw::test {
namespace {

constexpr size_t kEagerLimit = Settings{}.eager_limit;

class Transfer : public SetupTest {
 protected:
  /// Rank 0 sends to rank 1.
  void check(gpuwire_memory from, gpuwire_memory to, size_t size, size_t send_skew,
             size_t receive_skew) {
    SCOPED_TRACE(cat(name_of(from), " to ", name_of(to), ", ", size, " bytes"));
    const std::string large = GetParam().expected_route(from, to, size);
    gpuwire::Status status{};
    if (rank() == 0) {
      Block block{from, size, send_skew};
      status = context().send(block.fill(++seed_).data(), size, 1, 7);
      if (size > kEagerLimit) {
        EXPECT_EQ(route_name(context().query_route(block.data(), size, 1, to)), large);
      }
    } else {
      const Block block{to, size, receive_skew};
      status = context().recv(block.data(), size, GPUWIRE_ANY_SOURCE, GPUWIRE_ANY_TAG);
      EXPECT_TRUE(block.holds(++seed_));
    }
    EXPECT_EQ(status.size, size);
    EXPECT_EQ(status.peer, 1 - rank());
    EXPECT_EQ(status.tag, 7);
    Names allowed{size > kEagerLimit ? large : "eager/mpi"};
    if (size > 0 && on_gpu(from) && small_may_go_directly()) allowed.insert(large);
    EXPECT_TRUE(allowed.contains(route_name(status.route))) << route_name(status.route);
  }

  /// Whether one does depends on when its receive comes, or on whether the ranks have connected.
  static bool small_may_go_directly() {
    return GetParam().gpu_to_gpu == "ipc/ipc" || GetParam().gpu_to_gpu == "rdma/verbs";
  }

 private:
  uint64_t seed_ = 0;
};

TEST_P(Transfer, EveryPairOfMemoryKinds) {
  for (const gpuwire_memory from : memory_kinds()) {
    for (const gpuwire_memory to : memory_kinds()) {
      for (const size_t size : {size_t{0}, size_t{1001}, 300 * KiB + 3})
        check(from, to, size, 3, 10);
    }
  }
}

TEST_P(Transfer, SizesAroundEachThreshold) {
  // An envelope's length, a packet's, a plain message's, the eager limit, a short host message's,
  // the smallest fragment, and the largest batched copies.
  for (const size_t edge : {size_t{2}, size_t{40}, size_t{65}, size_t{3868}, size_t{3900},
                            kEagerLimit, 64 * KiB, 128 * KiB, 256 * KiB, 2 * MiB}) {
    for (const size_t size : {edge - 1, edge, edge + 1}) {
      check(usual_kind(), usual_kind(), size, 0, 0);
      check(kPageable, usual_kind(), size, 0, 0);
      check(usual_kind(), kPageable, size, 0, 0);
      check(kPageable, kPageable, size, 0, 0);
    }
  }
}

TEST_P(Transfer, EveryAlignment) {
  for (const size_t skew : {1, 2, 4, 8, 15}) {
    for (const size_t size : {size_t{7}, 40 * KiB + 5}) {
      check(usual_kind(), usual_kind(), size, skew, 0);
      check(usual_kind(), usual_kind(), size, skew, skew);
    }
  }
}

TEST_P(Transfer, AcrossTheSeamsOfVmmMappings) {
  SKIP_WITHOUT_GPU();
  check(GPUWIRE_MEMORY_VMM, GPUWIRE_MEMORY_VMM, 5 * MiB, 1, 1);
}

TEST_P(Transfer, LargeSizesAroundEachChunk) {
  for (const size_t size : {16 * MiB + 1, 32 * MiB + 8}) {
    check(usual_kind(), usual_kind(), size, 0, 8);
  }
  if (have_gpu()) check(GPUWIRE_MEMORY_POOL, GPUWIRE_MEMORY_POOL, 32 * MiB + 1, 0, 0);
}

TEST_P(Transfer, HugeMessagePast4GiBStaysWithinTheMemoryLimits) {
  check(usual_kind(), usual_kind(), 4 * GiB + 8, 0, 0);
  EXPECT_LE(context().counter("pinned_memory"), 256 * MiB);
  EXPECT_LE(context().counter("gpu_memory"), 256 * MiB);
}

TEST_P(Transfer, ToSelf) {
  for (const gpuwire_memory from : memory_kinds()) {
    for (const gpuwire_memory to : {kPageable, usual_kind()}) {
      for (const size_t size : {size_t{8}, 100 * KiB}) {
        Block out{from, size, 1};
        const Block in{to, size, 2};
        context().sendrecv(out.fill(size).data(), size, rank(), 0, in.data(), size, rank(), 0);
        EXPECT_TRUE(in.holds(size)) << name_of(from) << " to " << name_of(to);
      }
    }
  }
}

TEST_P(Transfer, SmallSendsToSelfFinishAloneAndMayBeTruncated) {
  for (const gpuwire_memory kind : {kPageable, usual_kind()}) {
    for (const size_t size : {size_t{1000}, 3 * KiB, kEagerLimit}) {
      Block out{kind, size};
      const Block whole{kind, size};
      const Block cut{kind, 8};
      for (int i = 0; i < 2; ++i) context().send(out.fill(size + i).data(), size, rank());
      context().recv(whole.data(), size, rank());
      EXPECT_TRUE(fails(GPUWIRE_ERR_TRUNCATED, "Post a larger receive",
                        [&] { context().recv(cut.data(), cut.size(), rank()); }));
      EXPECT_TRUE(whole.holds(size));
      EXPECT_TRUE(cut.holds(size + 1));
    }
  }
}

TEST_P(Transfer, SmallSendsFinishBeforeTheirReceives) {
  Block out{usual_kind(), kEagerLimit};
  const Block in{usual_kind(), kEagerLimit};
  for (int i = 0; i < 20; ++i) {
    const gpuwire::Route route = context().send(out.fill(i).data(), out.size(), 1 - rank()).route;
    if (GetParam().gpu_to_gpu != "rdma/verbs") {
      EXPECT_EQ(route.path, GPUWIRE_PATH_EAGER);
    }
  }
  barrier();
  for (int i = 0; i < 20; ++i) {
    context().recv(in.data(), in.size(), 1 - rank());
    EXPECT_TRUE(in.holds(i));
  }
}

TEST_P(Transfer, SmallGpuMessagesGoDirectlyToWaitingReceives) {
  SKIP_WITHOUT_GPU();
  constexpr size_t kSize = 100;
  Block block{kDevice, (small_may_go_directly() ? 200 : 4) * kSize};
  const gpuwire::Registration registration = context().register_buffer(block.data(), block.size());
  uint64_t direct = 0;
  // A receiver that has lost its core is not waiting, so a busy machine needs many tries.
  for (int round = 0; round < (small_may_go_directly() ? 300 : 1) && direct == 0; ++round) {
    block.fill(round + rank());
    std::vector<gpuwire::Request> requests;
    if (rank() == 0) barrier();
    for (size_t at = 0; at < block.size(); at += kSize) {
      requests.push_back(rank() == 0 ? context().isend(block.data() + at, kSize, 1)
                                     : context().irecv(block.data() + at, kSize, 0));
    }
    if (rank() == 1) barrier();
    for (const gpuwire::Status& status : gpuwire::waitall(requests)) {
      const std::string route = route_name(status.route);
      ASSERT_TRUE(route == GetParam().gpu_to_gpu || route == "eager/mpi") << route;
      direct += rank() == 1 && route != "eager/mpi" ? 1 : 0;
    }
    ASSERT_TRUE(block.holds(round));
    direct = sum_over_ranks(direct);
  }
  EXPECT_EQ(direct > 0, small_may_go_directly());
}

TEST_P(Transfer, AFinishedSendNeedsNoMoreCallsFromItsSender) {
  const Communicator node = Communicator::node_of(MPI_COMM_WORLD);
  if (node.size() < 2) GTEST_SKIP() << "needs both ranks on one node";
  const SharedSegment segment{page_size()};
  SegmentName name = segment.name();
  GW_MPI(Bcast, &name, sizeof name, MPI_BYTE, 0, node.get());
  const Owned shared = SharedSegment::attach(name);
  auto& received = *reinterpret_cast<std::atomic<int>*>(shared.get());
  int count = 0;
  for (const gpuwire_memory kind : {kPageable, usual_kind()}) {
    Block block{kind, kEagerLimit};
    block.fill(rank());
    ++count;
    if (rank() == 0) context().send(block.data(), block.size(), 1);
    if (rank() == 1) {
      std::this_thread::sleep_for(std::chrono::milliseconds{20});
      context().recv(block.data(), block.size(), 0);
      ++received;
    }
    while (received < count) std::this_thread::yield();
    EXPECT_TRUE(block.holds(0));
  }
  barrier();
}

TEST_P(Transfer, ProgressesWhileTheReceiverSitsInMpi) {
  Block block{usual_kind(), 1 * MiB};
  gpuwire::Request request;
  if (rank() == 0) context().send(block.fill(1).data(), block.size(), 1);
  if (rank() == 1) request = context().irecv(block.data(), block.size(), 0);
  barrier();
  request.wait();
  EXPECT_TRUE(block.holds(1));
}

TEST_P(Transfer, ShortReceiveIsAnErrorAndHarmsNothing) {
  for (const auto& [size, room] : {std::pair<size_t, size_t>{100, 99},
                                   {100, 0},
                                   {1 * MiB, 10},
                                   {1 * MiB, 0},
                                   {1 * MiB, 1 * MiB - 1}}) {
    for (const gpuwire_memory kind : {kPageable, usual_kind()}) {
      Block block{kind, rank() == 0 ? size : room};
      if (rank() == 0) {
        context().send(block.fill(size + room).data(), size, 1);
      } else {
        EXPECT_TRUE(fails(GPUWIRE_ERR_TRUNCATED, cat("has ", size, " bytes"),
                          [&] { context().recv(block.data(), block.size(), 0); }));
      }
      EXPECT_TRUE(block.holds(size + room));
    }
  }
}

TEST_P(Transfer, NewMemoryAtAFreedAddressGetsTheNewBytes) {
  for (const gpuwire_memory kind : memory_kinds()) {
    for (int round = 0; round < 3; ++round) check(kind, kind, 100 * KiB, 0, 0);
  }
}

TEST_P(Transfer, RepeatsNeitherRegisterNorAllocate) {
  Block out{usual_kind(), 200 * KiB};
  const Block in{usual_kind(), out.size()};
  const auto swap = [&](uint64_t seed) {
    context().sendrecv(out.fill(seed).data(), out.size(), 1 - rank(), 0, in.data(), in.size(),
                       1 - rank(), 0);
    EXPECT_TRUE(in.holds(seed));
    return context().counter("registrations") + context().counter("allocations");
  };
  const uint64_t after_first = swap(0);
  for (uint64_t seed = 1; seed < 5; ++seed) EXPECT_EQ(swap(seed), after_first);
}

TEST_P(Transfer, RegisteredAndLibraryMemory) {
  constexpr size_t kSize = 200 * KiB;
  for (const gpuwire_memory kind : {kPageable, usual_kind()}) {
    Block block{kind, kSize, 5};
    const gpuwire::Registration registration = context().register_buffer(block.data(), kSize);
    const gpuwire::Memory relay = context().alloc(kSize, kind);
    const int peer = 1 - rank();
    context().sendrecv(block.fill(rank()).data(), kSize, peer, 0, relay.get(), kSize, peer, 0);
    const gpuwire::Status status =
        context().sendrecv(relay.get(), kSize, peer, 0, block.fill(9).data(), kSize, peer, 0);
    EXPECT_TRUE(block.holds(rank()));
    EXPECT_EQ(route_name(status.route), GetParam().expected_route(kind, kind, status.size));
    EXPECT_EQ(context().counter("cached_ranges"), 0);
  }
}

TEST_P(Transfer, ThreadsThatNeverPickedAGpu) {
  constexpr int kThreads = 4;
  constexpr int kRounds = 6;
  std::vector<Block> out;
  std::vector<Block> in;
  for (int i = 0; i < kThreads * kRounds; ++i) {
    const size_t size = i % 2 == 0 ? 500 : 70 * KiB;
    out.emplace_back(usual_kind(), size).fill(i);
    in.emplace_back(usual_kind(), size);
  }
  const auto work = [&](int tag) {
    for (int i = tag * kRounds; i < (tag + 1) * kRounds; ++i) {
      gpuwire::Request receive = context().irecv(in[i].data(), in[i].size(), 1 - rank(), tag);
      gpuwire::Request send = context().isend(out[i].data(), out[i].size(), 1 - rank(), tag);
      while (!receive.test()) std::this_thread::yield();
      send.wait();
    }
    EXPECT_FALSE(runtime::has_context());
  };
  {
    std::array<std::jthread, kThreads> threads;
    for (int tag = 0; tag < kThreads; ++tag) threads[tag] = std::jthread{work, tag};
  }
  for (int i = 0; i < kThreads * kRounds; ++i) EXPECT_TRUE(in[i].holds(i));
}

TEST_P(Transfer, OneRankUsesSeveralGpus) {
  if (runtime::gpu_count() < 2) GTEST_SKIP() << "needs two GPUs";
  std::vector<Block> blocks;
  for (const int gpu : {0, 1}) {
    runtime::select_gpu(gpu);
    blocks.emplace_back(kDevice, 100 * KiB);
  }
  select_own_gpu();
  for (const int peer : {rank(), 1 - rank()}) {
    for (const int from : {0, 1}) {
      const uint64_t seed = 2 * from + (peer == rank() ? 1 : 0);
      const Block& in = blocks[1 - from];
      context().sendrecv(blocks[from].fill(seed).data(), in.size(), peer, 0, in.data(), in.size(),
                         peer, 0);
      EXPECT_TRUE(in.holds(seed));
    }
  }
}

INSTANTIATE_FOR_ALL_SETUPS(Transfer);

}  // namespace
}  // namespace gw::test
