// Collectives that stay on the GPU, and the vote that decides whether they can.
#include <complex>
#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <thread>

#include "plugin/plugin_support.hpp"
#include "support/random_collective.hpp"

namespace gw::test {
namespace {

/// The first `size` ranks, backwards, and the rest.
Comm split_at(int size) {
  return Comm{
      [=](MPI_Comm* c) { MPI_Comm_split(MPI_COMM_WORLD, rank() < size ? 0 : 1, -rank(), c); }};
}

TEST(GpuCollective, RandomCallsOnEveryNumberOfRanks) {
  for (int size = ranks(); 2 * size >= ranks(); --size) {
    const Comm comm = split_at(size);
    for (uint64_t seed = 100 * size; seed < 100U * size + 36; ++seed) {
      const RandomCollective one{seed, comm, seed % 5 == 0, Arguments::kKindsOfMpi};
      const uint64_t before = counter("gpu_collectives");
      EXPECT_EQ(one.call(nullptr), MPI_SUCCESS);
      EXPECT_TRUE(one.is_right());
      EXPECT_TRUE(!one.must_run_on_gpu() || counter("gpu_collectives") == before + 1) << seed;
    }
  }
}

TEST(GpuCollective, ManyInFlightOnTwoCommunicatorsWithOtherCollectivesBetween) {
  const std::array<Comm, 2> comms;
  std::deque<RandomCollective> cases;
  for (uint64_t seed = 0; seed < 22; ++seed)
    cases.emplace_back(seed * 3, comms[seed % 2], seed % 3 == 0);
  std::vector<MPI_Request> requests(cases.size() + 1);
  const uint64_t before = counter("gpu_collectives");
  uint64_t due = 0;
  // Neighbours start the two communicators' calls in different orders.
  for (size_t i = 0; i < cases.size(); ++i) {
    EXPECT_EQ(cases[i ^ rank() % 2].call(&requests[i]), MPI_SUCCESS);
    if (i == 7) MPI_Ibarrier(comms[0], &requests.back());
    if (i == 13) MPI_Barrier(comms[1]);
    due += cases[i].must_run_on_gpu() ? 1 : 0;
  }
  EXPECT_EQ(MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE),
            MPI_SUCCESS);
  for (const auto& one : cases) EXPECT_TRUE(one.is_right());
  EXPECT_GE(counter("gpu_collectives") - before, due);
}

TEST(GpuCollective, ALateFallbackOutlivesItsTypeAndCommunicator) {
  Block data{rank() == 0 ? kPageable : usual_kind(), 64};
  MPI_Request request = MPI_REQUEST_NULL;
  {
    const Comm comm;
    MPI_Datatype made = MPI_DATATYPE_NULL;
    MPI_Type_contiguous(32, MPI_BYTE, &made);
    if (rank() == 0) std::this_thread::sleep_for(std::chrono::milliseconds{20});
    MPI_Ibcast(data.fill(rank()).data(), 2, Type{made}, 0, comm, &request);
  }
  EXPECT_EQ(MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_SUCCESS);
  EXPECT_TRUE(data.holds(0));
}

TEST(GpuCollective, NobodyDependsOnAHostRootThatHasLeft) {
  if (ranks() == 1) GTEST_SKIP() << "needs two ranks";
  int process = getpid();
  MPI_Bcast(&process, 1, MPI_INT, 0, MPI_COMM_WORLD);
  const auto sign = std::filesystem::temp_directory_path() / cat("gpuwire-test-", process);
  Block data{rank() == 0 ? kPageable : usual_kind(), 16};
  MPI_Bcast(data.fill(rank()).data(), 16, MPI_BYTE, 0, MPI_COMM_WORLD);
  EXPECT_TRUE(data.holds(0));
  if (rank() == ranks() - 1) std::ofstream{sign} << "done";
  while (rank() == 0 && !std::filesystem::remove(sign))
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
}

TEST(GpuCollective, ManyCommunicatorsShareTheScratch) {
  SKIP_WITHOUT_GPU();
  const std::deque<Comm> comms(ranks() == 2 ? 70 : 3);  // More than have a twin.
  std::deque<Block> blocks;
  std::vector<MPI_Request> requests;
  constexpr int kCount = MiB / sizeof(int);
  const uint64_t before = counter("gpu_collectives");
  for (const Comm& comm : comms) {
    // A peer cannot map pool memory, so the terms must pass through the scratch.
    const Block& block = blocks.emplace_back(GPUWIRE_MEMORY_POOL, MiB);
    const std::vector<int> terms(kCount, static_cast<int>(blocks.size()) * (rank() + 1));
    runtime::copy(block.data(), terms.data(), MiB);
    MPI_Iallreduce(MPI_IN_PLACE, block.data(), kCount, MPI_INT, MPI_SUM, comm,
                   &requests.emplace_back());
  }
  EXPECT_EQ(MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE),
            MPI_SUCCESS);
  std::vector<int> sums(kCount);
  for (int i = 0; i < std::ssize(blocks); ++i) {
    runtime::copy(sums.data(), blocks[i].data(), MiB);
    EXPECT_TRUE(sums == std::vector<int>(kCount, (i + 1) * ranks() * (ranks() + 1) / 2)) << i;
  }
  // Without a twin, a non-blocking call is staged.
  EXPECT_GE(counter("gpu_collectives") - before, std::min<size_t>(comms.size(), 60));
  EXPECT_LE(counter("gpu_memory"), Settings{}.gpu_limit);
}

template <class T>
std::vector<T> reduced_on_gpu(const std::vector<T>& terms, MPI_Datatype type, MPI_Op op) {
  const Block data{kDevice, terms.size() * sizeof(T), alignof(T)};
  runtime::copy(data.data(), terms.data(), data.size());
  EXPECT_EQ(MPI_Allreduce(MPI_IN_PLACE, data.data(), static_cast<int>(terms.size()), type, op,
                          MPI_COMM_WORLD),
            MPI_SUCCESS);
  std::vector<T> result(terms.size());
  runtime::copy(result.data(), data.data(), data.size());
  return result;
}

/// Small whole numbers, whose sums and products are exact in any order.
template <class T>
void check_operators(MPI_Datatype type, std::initializer_list<MPI_Op> operators,
                     bool on_gpu = true) {
  for (MPI_Op op : operators) {
    std::mt19937 random(rank());
    std::vector<T> terms(37);
    for (T& term : terms) {
      const auto small = [&] { return static_cast<int>(random() % 4) - 1; };
      if constexpr (std::is_class_v<T>) {
        term = T(static_cast<float>(small()), static_cast<float>(small()));
      } else {
        term = static_cast<T>(type == MPI_C_BOOL ? small() & 1 : small());
      }
    }
    // One element at a time: Open MPI 4.1's vector code saturates narrow integers.
    std::vector<T> all(terms.size() * ranks());
    PMPI_Allgather(terms.data(), 37, type, all.data(), 37, type, MPI_COMM_WORLD);
    for (size_t i = terms.size(); i < all.size(); ++i) {
      T& result = all[i % 37];
      if (op != MPI_MIN && op != MPI_MAX) {
        PMPI_Reduce_local(&all[i], &result, 1, type, op);
      } else if constexpr (std::is_arithmetic_v<T>) {  // MPICH 4.0.2 orders unsigned as signed.
        result = op == MPI_MIN ? std::min(result, all[i]) : std::max(result, all[i]);
      }
    }
    all.resize(terms.size());
    const uint64_t staged = counter("staged_calls");
    EXPECT_TRUE(reduced_on_gpu(terms, type, op) == all) << typeid(T).name();
    EXPECT_EQ(counter("staged_calls") - staged, on_gpu ? 0U : 1U);
  }
}

TEST(GpuCollective, EveryOperatorOnEveryKindOfNumber) {
  SKIP_WITHOUT_GPU();
  const std::initializer_list<MPI_Op> all{MPI_SUM, MPI_PROD, MPI_MIN,  MPI_MAX, MPI_LAND,
                                          MPI_LOR, MPI_LXOR, MPI_BAND, MPI_BOR, MPI_BXOR};
  check_operators<int8_t>(MPI_INT8_T, all);
  check_operators<char>(MPI_CHAR, {MPI_SUM});
  check_operators<int16_t>(MPI_SHORT, all);
  check_operators<int32_t>(MPI_INT, all);
  check_operators<int64_t>(MPI_INT64_T, all);
  check_operators<uint8_t>(MPI_UINT8_T, {MPI_MIN, MPI_MAX});
  check_operators<uint16_t>(MPI_UINT16_T, {MPI_MIN, MPI_MAX});
  check_operators<uint32_t>(MPI_UINT32_T, {MPI_MIN, MPI_MAX});
  check_operators<uint64_t>(MPI_UINT64_T, {MPI_MIN, MPI_MAX});
  check_operators<uint8_t>(MPI_C_BOOL, {MPI_LAND, MPI_LOR, MPI_LXOR});
  check_operators<float>(MPI_FLOAT, {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX});
  check_operators<double>(MPI_DOUBLE, {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX});
  check_operators<std::complex<float>>(MPI_C_FLOAT_COMPLEX, {MPI_SUM, MPI_PROD});
  check_operators<std::complex<double>>(MPI_DOUBLE_COMPLEX, {MPI_SUM, MPI_PROD});
  check_operators<long double>(MPI_LONG_DOUBLE, {MPI_SUM}, false);
}

/// The padding of the result must keep its bytes.
template <class Value, class Index>
void check_locations(MPI_Datatype type, gpuwire_memory kind) {
  struct Pair {
    Value value;
    Index index;
  };
  constexpr int kCount = 37;
  std::mt19937 random(rank());
  std::vector<Pair> terms(kCount);
  for (Pair& term : terms)
    term = {static_cast<Value>(static_cast<int>(random() % 3) - 1),
            static_cast<Index>(random() % 5)};
  const Block in{kind, kCount * sizeof(Pair)};
  runtime::copy(in.data(), terms.data(), in.size());
  for (MPI_Op op : {MPI_MINLOC, MPI_MAXLOC}) {
    std::vector<Pair> best(kCount);
    PMPI_Allreduce(terms.data(), best.data(), kCount, type, op, MPI_COMM_WORLD);
    Block out{kind, in.size()};
    std::vector<char> wanted(in.size());
    std::vector<char> got(in.size());
    runtime::copy(wanted.data(), out.fill(7 + rank()).data(), out.size());
    for (size_t i = 0; i < kCount; ++i) {
      std::memcpy(&wanted[i * sizeof(Pair)], &best[i].value, sizeof(Value));
      std::memcpy(&wanted[i * sizeof(Pair) + offsetof(Pair, index)], &best[i].index, sizeof(Index));
    }
    const uint64_t staged = counter("staged_calls");
    EXPECT_EQ(MPI_Allreduce(in.data(), out.data(), kCount, type, op, MPI_COMM_WORLD), MPI_SUCCESS);
    runtime::copy(got.data(), out.data(), out.size());
    EXPECT_TRUE(got == wanted) << typeid(Pair).name();
    EXPECT_EQ(counter("staged_calls"), staged);
  }
}

TEST(GpuCollective, ValuesWithTheirIndexAndFortransLogical) {
  SKIP_WITHOUT_GPU();
  for (const gpuwire_memory kind : {kDevice, GPUWIRE_MEMORY_POOL}) {  // One for each algorithm.
    check_locations<int, int>(MPI_2INT, kind);
    check_locations<float, int>(MPI_FLOAT_INT, kind);
    check_locations<double, int>(MPI_DOUBLE_INT, kind);
    check_locations<long, int>(MPI_LONG_INT, kind);
    check_locations<short, int>(MPI_SHORT_INT, kind);
    check_locations<float, float>(MPI_2REAL, kind);
    check_locations<double, double>(MPI_2DOUBLE_PRECISION, kind);
  }
  const std::vector<int> truths{0, 1, rank() == 0 ? 1 : 0};
  const int alone = ranks() == 1 ? 1 : 0;
  const uint64_t staged = counter("staged_calls");
  EXPECT_EQ(reduced_on_gpu(truths, MPI_LOGICAL, MPI_LAND), (std::vector{0, 1, alone}));
  EXPECT_EQ(reduced_on_gpu(truths, MPI_LOGICAL, MPI_LOR), (std::vector{0, 1, 1}));
  EXPECT_EQ(reduced_on_gpu(truths, MPI_LOGICAL, MPI_LXOR), (std::vector{0, ranks() % 2, 1}));
#ifdef MPIX_C_FLOAT16
  // The smallest half, whose multiples count up in the bits.
  EXPECT_EQ(reduced_on_gpu(std::vector<uint16_t>{1}, MPIX_C_FLOAT16, MPI_SUM).front(), ranks());
#endif
  EXPECT_EQ(counter("staged_calls"), staged);
}

TEST(GpuCollective, ARankWithHostMemoryJoinsTheCallsThatOnlyMoveData) {
  SKIP_WITHOUT_GPU();
  const Comm comm;
  const gpuwire_memory kind = rank() == 1 ? kPageable : kDevice;
  Block data{kind, 100 * KiB};
  uint64_t staged = 0;
  for (int call = 0; call < 50; ++call) {
    staged = counter("staged_calls");
    const int root = call % ranks();
    MPI_Bcast(data.fill(call + rank()).data(), 100 * KiB, MPI_BYTE, root, comm);
    EXPECT_TRUE(data.holds(call + root));
  }
  EXPECT_EQ(counter("staged_calls"), staged);
  // With host memory everywhere, it is still the MPI's own.
  const uint64_t before = counter("gpu_collectives");
  int value = rank();
  MPI_Bcast(&value, 1, MPI_INT, ranks() - 1, comm);
  EXPECT_EQ(value, ranks() - 1);
  EXPECT_EQ(counter("gpu_collectives"), before);
}

TEST(GpuCollective, PersistentOnesStartInAnyOrderAndOutliveTheirCommunicator) {
  SKIP_WITHOUT_GPU();
  constexpr int kCount = 700'001;  // More than the scratch of one holds.
  Block spread{kDevice, 1000};
  const std::array sums{Block{kDevice, sizeof(int) * kCount},
                        Block{GPUWIRE_MEMORY_POOL, sizeof(int) * kCount}};
  std::array<MPI_Request, 3> requests{};
  {
    const Comm comm;
    for (const int i : {0, 1}) PERSISTENT(Allreduce)
    (MPI_IN_PLACE, sums[i].data(), kCount, MPI_INT, MPI_SUM, comm, MPI_INFO_NULL, &requests[i]);
    PERSISTENT(Bcast)(spread.data(), 1000, MPI_BYTE, 0, comm, MPI_INFO_NULL, &requests[2]);
  }
  const uint64_t before = counter("gpu_collectives");
  for (int round = 0; round < 3; ++round) {
    std::vector<int> values(kCount, round + rank());
    for (const Block& block : sums) runtime::copy(block.data(), values.data(), block.size());
    spread.fill(round + rank());
    for (int i = 0; i < 3; ++i) EXPECT_EQ(MPI_Start(&requests[(i + rank()) % 3]), MPI_SUCCESS);
    EXPECT_EQ(MPI_Waitall(3, requests.data(), MPI_STATUSES_IGNORE), MPI_SUCCESS);
    EXPECT_TRUE(spread.holds(round));
    for (const Block& block : sums) {
      runtime::copy(values.data(), block.data(), block.size());
      EXPECT_TRUE(values == std::vector(kCount, ranks() * (2 * round + ranks() - 1) / 2));
    }
  }
  EXPECT_EQ(counter("gpu_collectives") - before, 9);
  for (MPI_Request& request : requests) EXPECT_EQ(MPI_Request_free(&request), MPI_SUCCESS);
}

TEST(GpuCollective, EveryRankAndEveryRunGetsTheSameBits) {
  SKIP_WITHOUT_GPU();
  std::mt19937 random(rank());
  std::vector<float> terms(120'001);
  for (float& term : terms)
    term = std::ldexp(static_cast<float>(random()), -static_cast<int>(random() % 30));
  std::vector<float> first = reduced_on_gpu(terms, MPI_FLOAT, MPI_SUM);
  PMPI_Bcast(first.data(), static_cast<int>(first.size()), MPI_FLOAT, 0, MPI_COMM_WORLD);
  for (const size_t count : {terms.size(), size_t{1000}}) {  // One for each algorithm.
    std::this_thread::sleep_for(std::chrono::milliseconds{random() % 10});
    terms.resize(count);
    first.resize(count);
    EXPECT_TRUE(reduced_on_gpu(terms, MPI_FLOAT, MPI_SUM) == first);
  }
}

}  // namespace
}  // namespace gw::test
