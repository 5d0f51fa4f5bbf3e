// What a warm message from rank 0 to rank 1, on another node, costs at each end.
#include "bootstrap/node_map.hpp"
#include "core/progress.hpp"
#include "doubles/gdrcopy/controls.hpp"
#include "doubles/hca/controls.hpp"
#include "dual/interposed.hpp"
#include "dual/messenger.hpp"

namespace gw::test {
namespace {

/// What is not named is 0.
using Cost = std::map<std::string, uint64_t>;

constexpr std::array<size_t, 7> kSmallSizes{8, 40, 64, 65, 2 * KiB, 4 * KiB + 1, 16 * KiB};
constexpr std::array<size_t, 3> kLargeSizes{16 * KiB + 1, 300 * KiB, 1 * MiB};

class Counts : public DualTest {
 protected:
  /// The running totals. Only the emulated GPU counts calls of CUDA, and only on it does the
  /// software HCA reach GPU memory without allocating.
  Cost totals() const {
    Cost all{{"MPI messages", mpi_messages_so_far()}};
    for (const char* name : {"staged_bytes", "registrations", "kernels"})
      all[name] = messenger_.counter(name);
    for (const char* path : {"eager", "rdma", "pinned", "host"})
      all[path] = messenger_.messages_on(path);
    if (const soft_hca::Controls* hca = hca_) {
      all.insert({{"sends", hca->sends},
                  {"reads", hca->reads},
                  {"writes", hca->writes},
                  {"atomics", hca->atomics},
                  {"loopback writes", hca->loopback_writes},
                  {"loopback reads", hca->loopback_reads},
                  {"bytes out of the GPU", hca->bytes_out_of_gpu},
                  {"bytes into the GPU", hca->bytes_into_gpu}});
    }
    if (gpu_ != nullptr) {
      all.insert({{"CUDA copies", gpu_->copies},
                  {"CUDA launches", gpu_->launches},
                  {"allocations", allocations_}});
    }
#ifdef __SANITIZE_ADDRESS__
    all.erase("allocations");  // The pools then keep nothing, so that a use after free shows.
#endif
    if (gdrcopy_ != nullptr)
      all.insert({{"gdrcopy writes", gdrcopy_->writes}, {"gdrcopy reads", gdrcopy_->reads}});
    return all;
  }

  void move(Range range, bool blocking, MPI_Datatype type = MPI_BYTE) {
    const uint64_t before = allocations_so_far();
    if (blocking) {
      rank() == 0 ? messenger_.send(range, 1) : messenger_.recv(range, 0);
    } else {
      auto pending =
          rank() == 0 ? messenger_.isend(range, 1, 0, type) : messenger_.irecv(range, 0, 0, type);
      messenger_.wait(pending);
    }
    allocations_ += allocations_so_far() - before;
  }

  Cost cost_of(const std::function<void()>& work) const {
    const Cost before = totals();
    barrier();
    work();
    barrier();
    Cost cost = totals();
    for (auto& [name, count] : cost) count -= before.at(name);
    std::erase_if(cost, [](const auto& entry) { return entry.second == 0; });
    return cost;
  }

  Cost cost_of_message(Block& block, bool blocking) {
    const uint64_t seed = next_seed();
    block.fill(seed + rank());
    Cost cost = cost_of([&] { move(block.range(), blocking); });
    EXPECT_TRUE(block.holds(seed));
    return cost;
  }

  /// Three messages in a row must cost just this, blocking and not. Now and then another one also
  /// carries credit, or the news that an earlier buffer has been freed.
  void expect_cost(Block& block, const Cost& at_sender, const Cost& at_receiver,
                   const Names& ignored = {}) {
    const Cost& wanted = rank() == 0 ? at_sender : at_receiver;
    for (const bool blocking : {true, false}) {
      Cost other;
      int in_a_row = 0;
      for (int i = 0; i < 20 && in_a_row < 3; ++i) {
        Cost cost = cost_of_message(block, blocking);
        for (const std::string& name : ignored) cost.erase(name);
        if (cost != wanted) other = cost;
        in_a_row = sum_over_ranks(cost == wanted ? 0 : 1) == 0 ? in_a_row + 1 : 0;
      }
      EXPECT_EQ(in_a_row, 3) << block.size() << " bytes, blocking " << blocking << ", cost "
                             << testing::PrintToString(other) << " for "
                             << testing::PrintToString(wanted);
    }
  }

  void expect_rdma_through_slab(const std::function<void()>& work, size_t size) {
    Cost cost = cost_of(work);
    EXPECT_EQ(cost["rdma"], 1);
    EXPECT_EQ(cost["staged_bytes"], 0);
    EXPECT_EQ(cost[rank() == 0 ? "bytes out of the GPU" : "bytes into the GPU"], size);
    EXPECT_GT(messenger_.counter("gpu_memory"), 0);
    EXPECT_EQ(messenger_.latest_path().value_or(GPUWIRE_PATH_RDMA), GPUWIRE_PATH_RDMA);
  }

  const soft_hca::Controls* hca_ = soft_hca::controls();
  const emulated::GpuControls* gpu_ = emulated::gpu_controls();
  const soft_gdrcopy::Controls* gdrcopy_ = soft_gdrcopy::controls();
  uint64_t allocations_ = 0;
};
INSTANTIATE_FOR_BOTH_APIS(Counts);

TEST_P(Counts, ASmallMessageIsOneSend) {
  for (const size_t size : kSmallSizes) {
    Block block{kDevice, size, 3};
    ASSERT_TRUE(messenger_.warm_up(block));
    // A read of one byte proves that the write is in place.
    const Cost by_loopback{{"rdma", 1},
                           {"loopback writes", 1},
                           {"bytes into the GPU", size},
                           {"loopback reads", 1},
                           {"bytes out of the GPU", 1}};
    const Cost by_gdrcopy{{"rdma", 1}, {"gdrcopy writes", 1}};
    expect_cost(block,
                {{"rdma", 1}, {"MPI messages", 1}, {"sends", 1}, {"bytes out of the GPU", size}},
                gdrcopy_ != nullptr ? by_gdrcopy : by_loopback);
    EXPECT_EQ(messenger_.latest_path().value_or(GPUWIRE_PATH_RDMA), GPUWIRE_PATH_RDMA);
  }
}

/// The receiver's one send is the word that lets the sender finish, so none precedes the read.
TEST_P(Counts, ALargeMessageIsTheEnvelopeAndOneRead) {
  for (const size_t size : kLargeSizes) {
    Block block{kDevice, size, 3};
    ASSERT_TRUE(messenger_.warm_up(block));
    expect_cost(block, {{"rdma", 1}, {"MPI messages", 1}, {"bytes out of the GPU", size}},
                {{"rdma", 1}, {"reads", 1}, {"sends", 1}, {"bytes into the GPU", size}});
    EXPECT_EQ(messenger_.latest_path().value_or(GPUWIRE_PATH_RDMA), GPUWIRE_PATH_RDMA);
  }
}

TEST_P(Counts, ALongRunNeitherAllocatesNorCallsCuda) {
  constexpr int kMessages = 300;
  for (const size_t size : {16 * KiB, 17 * KiB}) {
    Block block{kDevice, size};
    ASSERT_TRUE(messenger_.warm_up(block));
    const auto run = [&] {
      for (int i = 0; i < kMessages; ++i) {
        move(block.range(), i % 2 == 0);
        barrier();
      }
    };
    run();
    Cost cost = cost_of(run);
    // On a busy machine a completion can be late enough to make a pool grow, but only once.
    for (int tries = 0; tries < 2 && sum_over_ranks(cost["allocations"]) > 0; ++tries)
      cost = cost_of(run);
    EXPECT_EQ(cost["rdma"], kMessages);
    for (const char* name : {"allocations", "CUDA copies", "CUDA launches", "staged_bytes"})
      EXPECT_EQ(cost[name], 0) << name << " at " << size;
  }
}

TEST_P(Counts, PoolAndManagedMemoryCrossThroughAGpuSlab) {
  for (const gpuwire_memory kind : {GPUWIRE_MEMORY_POOL, GPUWIRE_MEMORY_MANAGED}) {
    for (const size_t size : {size_t{8}, 16 * KiB, 3 * MiB + 1}) {
      SCOPED_TRACE(cat(size, " bytes of ", name_of(kind)));
      Block block{kind, size, 3};
      ASSERT_TRUE(messenger_.warm_up(block));
      const uint64_t seed = next_seed();
      block.fill(seed + rank());
      expect_rdma_through_slab([&] { move(block.range(), false); }, size);
      EXPECT_TRUE(block.holds(seed));
    }
  }
}

TEST_P(Counts, AStridedTypeCrossesThroughAGpuSlab) {
  constexpr int kRun = 24;
  constexpr int kStride = 40;
  const auto bytes_in = [](const Block& block) {
    std::vector<std::byte> bytes(block.size());
    runtime::copy(bytes.data(), block.data(), block.size());
    return bytes;
  };
  Block small{kDevice, 8};
  ASSERT_TRUE(messenger_.warm_up(small));
  for (const int runs : {2, 600, 20'000}) {
    SCOPED_TRACE(cat(runs, " runs"));
    MPI_Datatype vector = MPI_DATATYPE_NULL;
    MPI_Type_vector(runs, kRun, kStride, MPI_BYTE, &vector);
    const OwnedType type{vector};
    Block block{kDevice, static_cast<size_t>(runs) * kStride};
    move(block.range(), false, type.get());

    const std::vector<std::byte> sent = bytes_in(block.fill(0));
    std::vector<std::byte> wanted = bytes_in(block.fill(rank()));
    for (size_t at = 0; at < block.size(); at += kStride) std::copy_n(&sent[at], kRun, &wanted[at]);
    expect_rdma_through_slab([&] { move(block.range(), false, type.get()); },
                             static_cast<size_t>(runs) * kRun);
    EXPECT_TRUE(bytes_in(block) == wanted);
    EXPECT_TRUE(block.holds(0, 0));
  }
}

/// Needs no control of the HCA, so it also runs on kernel verbs.
using GpuDirect = Counts;
INSTANTIATE_FOR_BOTH_APIS(GpuDirect);

TEST_P(GpuDirect, SmallAndLargeMessagesAreNeverStaged) {
  for (const gpuwire_memory kind : {kDevice, GPUWIRE_MEMORY_POOL}) {
    for (const size_t size : {size_t{8}, 16 * KiB, 16 * KiB + 1, 300 * KiB}) {
      SCOPED_TRACE(cat(size, " bytes of ", name_of(kind)));
      Block block{kind, size, 3};
      ASSERT_TRUE(messenger_.warm_up(block));
      Cost cost = cost_of_message(block, false);
      EXPECT_EQ(cost["rdma"], 1);
      EXPECT_EQ(cost["staged_bytes"], 0);
      if (kind == kDevice) {
        EXPECT_EQ(cost["CUDA copies"] + cost["CUDA launches"] + cost["kernels"], 0);
      }
    }
  }
}

using CountsWithoutGpuDirect = Counts;
INSTANTIATE_FOR_BOTH_APIS(CountsWithoutGpuDirect);

/// Beyond what the MPI sends without needing the receiver, a message goes in parts.
TEST_P(CountsWithoutGpuDirect, ASmallMessageIsOneCopyAtEachEndAndOneMpiMessage) {
  for (const size_t size : kSmallSizes) {
    Block block{kDevice, size, 3};
    ASSERT_TRUE(messenger_.warm_up(block, "eager"));
    // The launch is no kernel, but the write of a flag behind the copy.
    const Cost at_receiver{
        {"eager", 1}, {"CUDA copies", 1}, {"CUDA launches", 1}, {"staged_bytes", size}};
    Cost at_sender = at_receiver;
    Names ignored{"allocations"};  // The emulated GPU makes some for each copy.
    if (size <= kLeastMpiEagerLimit) {
      at_sender["MPI messages"] = 1;
    } else {
      ignored.insert("MPI messages");
    }
    expect_cost(block, at_sender, at_receiver, ignored);
  }
}

using CountsWithGdrcopy = Counts;
INSTANTIATE_FOR_BOTH_APIS(CountsWithGdrcopy);

TEST_P(CountsWithGdrcopy, ATinyMessageNeedsNoCudaCopy) {
  for (const size_t size : {size_t{1}, size_t{8}, 1 * KiB}) {
    Block block{kDevice, size, 3};
    ASSERT_TRUE(messenger_.warm_up(block, "eager"));
    expect_cost(block,
                {{"eager", 1}, {"gdrcopy reads", 1}, {"MPI messages", 1}, {"staged_bytes", size}},
                {{"eager", 1}, {"gdrcopy writes", 1}});
  }
}

TEST_P(CountsWithGdrcopy, ASendToSelfFinishesAlone) {
  Block out{kDevice, 1 * KiB};
  const Block in{kDevice, out.size()};
  messenger_.send(out.fill(1).range(), rank());
  messenger_.recv(in.range(), rank());
  EXPECT_TRUE(in.holds(1));
  EXPECT_GT(gdrcopy_->reads, 0);
}

TEST_P(CountsWithGdrcopy, TheCpuReadsNeitherALongerMessageNorAWholeBurst) {
  Block tiny{kDevice, 8};
  ASSERT_TRUE(messenger_.warm_up(tiny, "eager"));
  Block longer{kDevice, 1 * KiB + 1};
  EXPECT_EQ(cost_of_message(longer, true)["gdrcopy reads"], 0);

  // A poll of the progress thread between two sends starts a new burst, so the best attempt counts.
  const int attempts = uses_progress_thread() ? 20 : 1;
  uint64_t fewest = UINT64_MAX;
  for (int attempt = 0; attempt < attempts; ++attempt) {
    const uint64_t seed = next_seed();
    longer.fill(seed + rank());
    Cost cost = cost_of([&] {
      std::vector<Messenger::Pending> burst;
      for (size_t at = 0; at < longer.size(); at += 205) {
        const Range part = longer.range().part(at, 205);
        burst.push_back(rank() == 0 ? messenger_.isend(part, 1) : messenger_.irecv(part, 0));
      }
      for (Messenger::Pending& pending : burst) messenger_.wait(pending);
    });
    fewest = std::min(fewest, cost["gdrcopy reads"]);
    EXPECT_TRUE(longer.holds(seed));
  }
  EXPECT_EQ(fewest, rank() == 0 ? 1 : 0);
}

using CountsOverUcx = Counts;
/// The plugin leaves a message from host memory to the MPI.
INSTANTIATE_TEST_SUITE_P(Only, CountsOverUcx, testing::Values(Api::library),
                         testing::PrintToStringParamName());

/// Over UCX, the MPI carries every control message.
TEST_P(CountsOverUcx, TheReceiverAsksForNothingBeforeTheData) {
  const auto receiver_speaks_first = [&](Block& block) {
    const uint64_t seed = next_seed();
    block.fill(seed + rank());
    barrier();
    bool early = false;
    before_mpi_message([&] { early = early || !block.holds(seed); });
    move(block.range(), true);
    before_mpi_message(nullptr);
    EXPECT_TRUE(block.holds(seed));
    return early;
  };
  Block first{kPageable, 100 * KiB};
  EXPECT_EQ(receiver_speaks_first(first), rank() == 1) << "the first message needs an address";
  for (const size_t size : kLargeSizes) {
    Block block{kPageable, size, 3};
    EXPECT_FALSE(receiver_speaks_first(block)) << size;
    expect_cost(block, {{"host", 1}, {"MPI messages", 1}}, {{"host", 1}, {"MPI messages", 1}});
  }
  EXPECT_EQ(messenger_.counter("ucx.wire_bytes") > 0, rank() == 0);
}

}  // namespace
}  // namespace gw::test
