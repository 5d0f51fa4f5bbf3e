// The library's collectives, over every setup.
#include <gpuwire/collective.hpp>

#include <deque>

#include "support/random_collective.hpp"
#include "support/setups.hpp"

namespace gw::test {
namespace {

gpuwire::Request start(const gpuwire::Context& context, const Arguments& a) {
  MPI_Datatype u = MPI_UNSIGNED;
  switch (a.kind) {
    case Arguments::bcast:
      return gpuwire::bcast(context, a.out, a.count, u, a.root);
    case Arguments::allgather:
      return gpuwire::allgather(context, a.in, a.out, a.count, u);
    case Arguments::allgatherv:
      return gpuwire::allgatherv(context, a.in, a.out, a.out_counts.data(), a.out_places.data(), u);
    case Arguments::alltoall:
      return gpuwire::alltoall(context, a.in, a.out, a.count, u);
    case Arguments::alltoallv:
      return gpuwire::alltoallv(context, a.in, a.in_counts.data(), a.in_places.data(), a.out,
                                a.out_counts.data(), a.out_places.data(), u);
    case Arguments::reduce:
      return gpuwire::reduce(context, a.in, a.out, a.count, u, a.op, a.root);
    case Arguments::allreduce:
      return gpuwire::allreduce(context, a.in, a.out, a.count, u, a.op);
    default:
      return gpuwire::reduce_scatter(context, a.in, a.out, a.out_counts.data(), u, a.op);
  }
}

class Collectives : public SetupTest {};

TEST_P(Collectives, RandomCallsInFlightMatchTheHostMpi) {
  const uint64_t first = std::hash<std::string>{}(GetParam().name) % 1000 * 1000;
  for (const bool mixed : {false, true}) {
    std::deque<RandomCollective> cases;
    for (uint64_t i = 0; i < 16; ++i)
      cases.emplace_back(first + i, MPI_COMM_WORLD, mixed && i % 3 != 1);
    std::vector<gpuwire::Request> requests;
    requests.reserve(cases.size());
    for (const auto& one : cases) requests.push_back(start(context(), one.arguments()));
    const std::vector<gpuwire::Status> statuses = gpuwire::waitall(requests);
    for (size_t i = 0; i < cases.size(); ++i) {
      EXPECT_TRUE(cases[i].is_right());
      const bool staged =
          std::string_view{statuses[i].route.reason}.starts_with("the MPI works on a host copy");
      EXPECT_FALSE(staged && cases[i].must_run_on_gpu()) << i;
    }
  }
}

TEST_P(Collectives, ALargeBcastFromTheLastRank) {
  Block data{usual_kind(), 8 * MiB + 5, 1};
  gpuwire::bcast(context(), data.fill(rank()).data(), data.size(), MPI_BYTE, ranks() - 1).wait();
  EXPECT_TRUE(data.holds(ranks() - 1));
}

TEST_P(Collectives, ALargeSumTakesThePathAndStaysInBounds) {
  SKIP_WITHOUT_GPU();
  const size_t count = 1100 * KiB + 1;
  std::vector<unsigned> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = static_cast<unsigned>(i * (rank() + 1));
  const Block data{kDevice, count * sizeof(unsigned), 4};
  runtime::copy(data.data(), values.data(), data.size());
  Names routes;
  Names paths;
  for (int peer = 0; peer < ranks(); ++peer) {
    if (peer != rank()) paths.insert(path_of(*routes.insert(gpu_route_to(peer)).first));
  }
  const auto sum = [&] {
    const gpuwire::Status status =
        gpuwire::allreduce(context(), MPI_IN_PLACE, data.data(), count, MPI_UNSIGNED, MPI_SUM)
            .wait();
    EXPECT_TRUE(routes.contains(route_name(status.route))) << route_name(status.route);
  };
  const auto counter = [&](const std::string& name) { return context().counter(name.c_str()); };
  EXPECT_EQ(paths_taken(counter, sum), paths);
  EXPECT_EQ(context().counter("gpu_collectives"), 1U);
  EXPECT_EQ(context().counter("staged_calls"), 0U);
  EXPECT_LE(context().counter("gpu_memory"), parse_settings(GetParam().settings).gpu_limit);
  runtime::copy(values.data(), data.data(), data.size());
  size_t wrong = 0;
  for (size_t i = 0; i < count; ++i)
    wrong += values[i] != static_cast<unsigned>(i * ranks() * (ranks() + 1) / 2) ? 1 : 0;
  EXPECT_EQ(wrong, 0U);
}

INSTANTIATE_FOR_ALL_SETUPS(Collectives);

/// A schedule gives the same bytes and the same route, but by messages and with more launches.
TEST(DirectAlgorithm, ASumWithinANodeTakesOneLaunchForEachLaneAndNoMessage) {
  SKIP_WITHOUT_GPU();
  for (const auto& [count, lanes] : {std::pair{100 * KiB, 1}, {1100 * KiB, ranks()}}) {
    const gpuwire::Context context = open_context();
    std::vector<int> values(count, rank() + 1);
    const Block data{kDevice, count * sizeof(int)};
    runtime::copy(data.data(), values.data(), data.size());
    gpuwire::allreduce(context, MPI_IN_PLACE, data.data(), count, MPI_INT, MPI_SUM).wait();
    runtime::copy(values.data(), data.data(), data.size());
    EXPECT_TRUE(values == std::vector<int>(count, ranks() * (ranks() + 1) / 2));
    EXPECT_EQ(sum_over_ranks(context.counter("kernels") + context.counter("resident_orders")),
              lanes);
    EXPECT_EQ(context.counter("ipc.wire_bytes"), context.counter("ipc.sent_bytes"));
    EXPECT_EQ(context.counter("ipc.received_messages"), 0U);
    EXPECT_EQ(context.counter("eager.received_messages"), 0U);
  }
}

/// The last rank has nothing for itself.
int units_between(int from, int to) {
  return from == to && to == ranks() - 1 ? 0 : 1 + (from + 2 * to) % 3;
}

void swap_uneven_blocks(const gpuwire::Context& context, int unit) {
  std::vector<int> sent;
  std::vector<int> received;
  std::vector<int> places;
  std::vector<char> out(size_t{4} * unit * ranks());
  std::vector<char> wanted(out.size());
  for (int peer = 0; peer < ranks(); ++peer) {
    sent.push_back(units_between(rank(), peer) * unit);
    received.push_back(units_between(peer, rank()) * unit);
    places.push_back(4 * unit * peer + 1);
    std::fill_n(&out[places.back()], sent.back(), 10 * rank() + peer + 1);
    std::fill_n(&wanted[places.back()], received.back(), 10 * peer + rank() + 1);
  }
  const Block from{kDevice, out.size()};
  const Block to{kDevice, out.size()};
  runtime::copy(from.data(), out.data(), out.size());
  std::ranges::fill(out, 0);
  runtime::copy(to.data(), out.data(), out.size());
  gpuwire::alltoallv(context, from.data(), sent.data(), places.data(), to.data(), received.data(),
                     places.data(), MPI_BYTE)
      .wait();
  runtime::copy(out.data(), to.data(), out.size());
  EXPECT_TRUE(out == wanted);
}

/// A schedule may launch a kernel for each envelope that arrives.
TEST(DirectAlgorithm, AnAlltoallWithinANodeTakesOneLaunchOnEachRank) {
  SKIP_WITHOUT_GPU();
  constexpr int kUnit = 600 * KiB;  // Too large for the resident kernel.
  const gpuwire::Context context = open_context();
  swap_uneven_blocks(context, kUnit);
  EXPECT_EQ(context.counter("kernels"), 1U);
  uint64_t units = 0;
  for (int peer = 0; peer < ranks(); ++peer) units += units_between(peer, rank());
  EXPECT_EQ(context.counter("ipc.received_bytes"), units * kUnit);
  EXPECT_EQ(context.counter("ipc.wire_bytes"), context.counter("ipc.sent_bytes"));
}

TEST(DirectAlgorithm, ASparseAlltoallWaitsOnlyForItsPartners) {
  SKIP_WITHOUT_GPU();
  const gpuwire::Context context = open_context();
  const int partner = (ranks() - rank()) % ranks();
  std::vector<int> counts(ranks());
  const std::vector<int> places(ranks());
  counts[partner] = 100 * KiB;
  Block from{kDevice, 100 * KiB};
  const Block to{kDevice, from.size()};
  gpuwire::Request request =
      gpuwire::alltoallv(context, from.fill(rank()).data(), counts.data(), places.data(), to.data(),
                         counts.data(), places.data(), MPI_BYTE);
  if (rank() == 0) barrier();  // Meanwhile it makes no progress.
  request.wait();
  if (rank() != 0) barrier();
  EXPECT_TRUE(to.holds(partner));
}

TEST(CollectiveInput, AnAlltoallIsWholeIfOneRankCannotMapTheOthers) {
  SKIP_WITHOUT_EMULATED_GPU();
  const gpuwire::Context context = open_context();
  emulated::gpu_controls()->refuse_ipc_open = rank() == 0;
  swap_uneven_blocks(context, 100 * KiB);
  emulated::gpu_controls()->refuse_ipc_open = false;
  EXPECT_EQ(context.counter("gpu_collectives"), 1U);
}

TEST(CollectiveInput, ARefusedCallHasNoEffect) {
  const gpuwire::Context context = open_context();
  Block data{usual_kind(), 64};
  const auto bcast = [&](void* buffer, size_t count, MPI_Datatype type, int root) {
    return [=, &context] { gpuwire::bcast(context, buffer, count, type, root).wait(); };
  };
  if (rank() == 0) {
    EXPECT_TRUE(fails(GPUWIRE_ERR_ARGUMENT, "root", bcast(data.data(), 1, MPI_BYTE, ranks())));
    EXPECT_TRUE(fails(GPUWIRE_ERR_ARGUMENT, "null", bcast(nullptr, 1, MPI_BYTE, 0)));
    EXPECT_TRUE(
        fails(GPUWIRE_ERR_ARGUMENT, "datatype", bcast(data.data(), 1, MPI_DATATYPE_NULL, 0)));
    EXPECT_TRUE(fails(GPUWIRE_ERR_ARGUMENT, "INT_MAX", bcast(data.data(), 3 * GiB, MPI_BYTE, 0)));
    EXPECT_TRUE(!have_gpu() ||
                fails(GPUWIRE_ERR_ARGUMENT, "past the end", bcast(data.data(), GiB, MPI_BYTE, 0)));
  }
  EXPECT_EQ(gpuwire_bcast(context.get(), data.fill(rank()).data(), 64, MPI_BYTE, 1, nullptr),
            GPUWIRE_SUCCESS);
  EXPECT_TRUE(data.holds(1));
}

TEST(CollectiveInput, AFailureOnOneRankEndsItOnAll) {
  SKIP_WITHOUT_GPU();
  const gpuwire::Context context = open_context();
  const Block in{kDevice, 64};
  const Block out{kDevice, 64};
  const std::array counts{rank() == 0 ? 8 : 4, 4};  // Rank 0 sends itself more than it takes.
  const std::array places{0, 32};
  const auto swap = [&] {
    gpuwire::alltoallv(context, in.data(), counts.data(), places.data(), out.data(),
                       std::array{4, 4}.data(), places.data(), MPI_BYTE)
        .wait();
  };
  if (rank() == 0) {
    EXPECT_TRUE(fails(GPUWIRE_ERR_TRUNCATED, "8 bytes", swap));
    return;  // It closes its context, while rank 1 goes on.
  }
  EXPECT_TRUE(fails(GPUWIRE_ERR_PEER, "rank 0", [&] {
    swap();
    swap();
  }));
}

TEST(CollectiveInput, OneRankThatCannotMapTheOthersSpoilsNothing) {
  SKIP_WITHOUT_EMULATED_GPU();
  for (const size_t count : {size_t{5}, MiB}) {
    const gpuwire::Context context = open_context();
    emulated::gpu_controls()->refuse_ipc_open = rank() == 0;
    std::vector<int> values(count, rank() + 1);
    const Block data{kDevice, count * sizeof(int)};
    runtime::copy(data.data(), values.data(), data.size());
    gpuwire::allreduce(context, MPI_IN_PLACE, data.data(), count, MPI_INT, MPI_SUM).wait();
    emulated::gpu_controls()->refuse_ipc_open = false;
    runtime::copy(values.data(), data.data(), data.size());
    EXPECT_TRUE(values == std::vector<int>(count, 3));
    EXPECT_EQ(context.counter("gpu_collectives"), 1U);
  }
}

TEST(CollectiveInput, TheSettingTurnsThemOff) {
  SKIP_WITHOUT_GPU();
  const gpuwire::Context context = open_context({{"GPUWIRE_GPU_COLLECTIVES", "Off"}});
  Block data{kDevice, 64};
  gpuwire::bcast(context, data.fill(rank()).data(), 64, MPI_BYTE, 0).wait();
  EXPECT_TRUE(data.holds(0));
  EXPECT_EQ(context.counter("staged_calls"), 1U);
}

class HugeCollectives : public SetupTest {};

TEST_P(HugeCollectives, MoreThanTwoGibibytes) {
  SKIP_WITHOUT_GPU();
  const gpuwire::Context& context = this->context();
  const size_t count = 256 * MiB + 3;
  Block data{kDevice, count * sizeof(uint64_t)};
  if (rank() == 0) data.fill(7);
  gpuwire::bcast(context, data.data(), count, MPI_UINT64_T, 0).wait();
  // Only the other rank can now supply the last word.
  const Range end = data.range().part(data.size() - 8, 8);
  const uint64_t zero = 0;
  if (rank() == 0) runtime::copy(end.data, &zero, end.size);
  gpuwire::allreduce(context, MPI_IN_PLACE, data.data(), count, MPI_UINT64_T, MPI_BOR).wait();
  EXPECT_TRUE(data.holds(7));
  EXPECT_EQ(context.counter("gpu_collectives"), 2U);
  EXPECT_LE(context.counter("gpu_memory"), Settings{}.gpu_limit);
}

INSTANTIATE_FOR_ALL_SETUPS(HugeCollectives);

}  // namespace
}  // namespace gw::test
