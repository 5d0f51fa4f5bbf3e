// Seeded random traffic from several threads, through the plugin and the library at once, on
// buffers that are allocated and freed all the time. TEST_SECONDS and TEST_SEED vary it.
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <filesystem>
#include <fstream>
#include <span>
#include <thread>

#include "plugin/plugin_support.hpp"
#include "support/random_collective.hpp"
#include "tools/common/tool.hpp"

namespace gw::test {
namespace {

constexpr int kThreads = 3;

int64_t heap_in_use() {
#if __GLIBC_PREREQ(2, 33)
  const auto heap = mallinfo2();
#else
  const auto heap = mallinfo();
#endif
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
}

struct Usage {
  static Usage now() {
    size_t pages = 0;
    size_t resident = 0;
    size_t shared = 0;
    std::ifstream{"/proc/self/statm"} >> pages >> resident >> shared;
    const std::filesystem::directory_iterator files{"/proc/self/fd"};
    return {static_cast<int64_t>((resident - shared) * page_size()), heap_in_use(),
            have_gpu() ? -static_cast<int64_t>(runtime::free_gpu_memory()) : 0,
            std::distance(begin(files), end(files))};
  }
  int64_t host;
  int64_t heap;
  int64_t gpu;  ///< Up to a constant.
  int64_t files;
};

/// A single sample may count mappings that only wait for an idle GPU to be closed.
Usage median_of(std::span<Usage> samples) {
  Usage median{};
  for (const auto field : {&Usage::host, &Usage::heap, &Usage::gpu, &Usage::files}) {
    std::sort(samples.begin(), samples.end(),
              [&](const Usage& a, const Usage& b) { return a.*field < b.*field; });
    median.*field = samples[samples.size() / 2].*field;
  }
  return median;
}

/// One thread's share. Threads of one number talk to each other.
class Worker {
 public:
  Worker(const gpuwire::Context& context, int number) : context_{context}, number_{number} {}

  void work(uint64_t seed) {
    if (have_gpu()) select_own_gpu();
    std::mt19937_64 shared{seed * kThreads + number_};
    own_.seed(shared() + rank());
    for (int step = 0; step < 8; ++step) {
      const uint64_t key = shared() % 1'000'000'000;
      if (step % 4 == 3) {
        collective(key);
      } else {
        shift(key);
      }
    }
  }

 private:
  /// Each rank sends a burst to the rank a random distance on.
  void shift(uint64_t key) {
    std::mt19937_64 shared{key};
    const int distance = static_cast<int>(shared() % ranks());
    const int to = (rank() + distance) % ranks();
    const int from = (rank() + ranks() - distance) % ranks();
    const bool by_plugin = shared() % 2 == 0;
    const auto kinds = memory_kinds();
    std::deque<Block> blocks;
    std::vector<MPI_Request> plain;
    std::vector<gpuwire::Request> ours;
    for (uint64_t i = 0, count = 1 + shared() % 4; i < count; ++i) {
      const size_t limit = size_t{8} << shared() % 19;
      const int size = static_cast<int>(shared() % limit);
      std::byte* in = blocks.emplace_back(kinds[own_() % kinds.size()], size, own_() % 16).data();
      std::byte* out = blocks.emplace_back(kinds[own_() % kinds.size()], size, own_() % 16)
                           .fill(key + 64 * i + rank())
                           .data();
      if (by_plugin) {
        EXPECT_EQ(MPI_Isend(out, size, MPI_BYTE, to, 0, comm_, &plain.emplace_back()), MPI_SUCCESS);
        EXPECT_EQ(MPI_Irecv(in, size, MPI_BYTE, from, 0, comm_, &plain.emplace_back()),
                  MPI_SUCCESS);
      } else {
        ours.push_back(context_.irecv(in, size, from, number_));
        ours.push_back(context_.isend(out, size, to, number_));
      }
    }
    EXPECT_EQ(MPI_Waitall(static_cast<int>(plain.size()), plain.data(), MPI_STATUSES_IGNORE),
              MPI_SUCCESS);
    gpuwire::waitall(ours);
    for (size_t i = 0; i < blocks.size() / 2; ++i)
      ASSERT_TRUE(blocks[2 * i].holds(key + 64 * i + from)) << key;
  }

  void collective(uint64_t key) {
    const RandomCollective one{key, comm_, key % 7 == 0};
    MPI_Request request = MPI_REQUEST_NULL;
    ASSERT_EQ(one.call(key % 3 == 0 ? nullptr : &request), MPI_SUCCESS);
    ASSERT_EQ(MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_SUCCESS);
    ASSERT_TRUE(one.is_right());
  }

  const gpuwire::Context& context_;
  int number_;
  Comm comm_;
  std::mt19937_64 own_;
};

/// Once all buffers are freed, every mapping of one must go: only our slabs stay.
testing::AssertionResult mappings_go(const gpuwire::Context& context) {
  return eventually(
      [&] { return context.counter("cached_ranges") + counter("cached_ranges") == 0; });
}

/// Pools and spares grow now and then, but a leak grows with every repeat of the same calls.
TEST(Leaks, RepeatedCallsStopGrowing) {
  constexpr int kRounds = 20;           // Some 300 messages and 40 collectives.
  constexpr int64_t kHeapNoise = 1024;  // Less than one allocation for each collective.
  const gpuwire::Context context = open_context();
  Worker worker{context, 0};
  Usage before = Usage::now();
  for (int repeats = 1;; ++repeats) {
    for (int round = 0; round < kRounds; ++round) worker.work(round);
    ASSERT_TRUE(mappings_go(context));
    const Usage after = Usage::now();
    if (tools::on_all_ranks(after.heap - before.heap <= kHeapNoise && after.gpu <= before.gpu &&
                            after.files <= before.files)) {
      break;
    }
    ASSERT_LT(repeats, 30) << "the last repeat took " << after.heap - before.heap
                           << " bytes of heap, " << after.gpu - before.gpu << " of GPU memory and "
                           << after.files - before.files << " files";
    before = after;
  }
}

TEST(Soak, NoWrongByteAndNoMappingLeft) {
  const std::chrono::seconds length{from_environment("TEST_SECONDS", 6)};
  const uint64_t seed = from_environment("TEST_SEED", 1) << 32;
  const gpuwire::Context context = open_context();
  std::deque<Worker> workers;
  for (int i = 0; i < kThreads; ++i) workers.emplace_back(context, i);

  std::vector<Usage> samples;
  const Clock::time_point start = Clock::now();
  while (!tools::on_all_ranks(samples.size() >= 3 && Clock::now() - start > length)) {
    std::vector<std::jthread> threads;
    threads.reserve(workers.size());
    for (Worker& worker : workers)
      threads.emplace_back([&] { worker.work(seed + samples.size()); });
    threads.clear();
    ASSERT_TRUE(mappings_go(context));
    samples.push_back(Usage::now());
    barrier();
  }

  const size_t few = 1 + samples.size() / 30;
  const Usage early = median_of(std::span{samples}.subspan(samples.size() / 3, few));
  const Usage late = median_of(std::span{samples}.last(few));
  const uint64_t by_ipc =
      context.counter("ipc.received_messages") + counter("ipc.received_messages");
  std::printf(
      "rank %d: %zu rounds, %ju ipc messages; in the last two thirds host %+jd KiB, GPU %+jd KiB, "
      "files %+jd\n",
      rank(), samples.size(), uintmax_t{by_ipc}, intmax_t{late.host - early.host} / 1024,
      intmax_t{late.gpu - early.gpu} / 1024, intmax_t{late.files - early.files});
  EXPECT_EQ(by_ipc > 0, have_gpu());
  // Pools and spares take about half a minute to reach their size under this traffic, so a short
  // run leaves growth to the test above.
  if (length < std::chrono::seconds{100}) return;
  EXPECT_LE(late.host - early.host, static_cast<int64_t>(32 * MiB));
  EXPECT_LE(late.gpu - early.gpu, static_cast<int64_t>(32 * MiB));
  EXPECT_LE(late.files - early.files, 2);
}

}  // namespace
}  // namespace gw::test
