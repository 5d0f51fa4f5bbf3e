// Queues, plans and the reducer, over every setup.
#include <deque>
#include <thread>

#include "support/random_type.hpp"
#include "support/stream_fixture.hpp"

namespace gw::test {
namespace {

TEST_P(Streams, ARingOfAnySizeDoesNotDeadlock) {
  const gpuwire::Queue queue{context(), {next()}};
  EXPECT_EQ(route_name(queue.route(previous())), gpu_route_to(previous()));
  const Stream stream;
  // With small slots, a few MiB are already many times what they hold.
  const size_t large = GetParam().settings.empty() ? 21 * MiB : 3 * MiB;
  for (const size_t size : {size_t{0}, size_t{1}, 70 * KiB + 3, large + 5}) {
    Block out{kDevice, size, 1};
    const Block in{GPUWIRE_MEMORY_POOL, size, 4};
    queue.group(ring(out.fill(size + rank()), in), stream);
    stream.synchronize();
    queue.check();
    EXPECT_TRUE(in.holds(size + previous()));
  }
}

TEST_P(Streams, AllreduceFollowsItsStreamAndTheLastCall) {
  const gpuwire::Reducer reducer{context()};
  const std::array<Stream, 2> streams;
  for (const size_t count : {size_t{0}, size_t{3}, 600 * KiB + 1}) {
    const size_t size = count * sizeof(unsigned);
    Block source{kDevice, size};
    std::vector<unsigned> wanted(count);
    runtime::copy(wanted.data(), source.fill(rank()).data(), size);
    MPI_Allreduce(MPI_IN_PLACE, wanted.data(), static_cast<int>(count), MPI_UNSIGNED, MPI_SUM,
                  MPI_COMM_WORLD);
    const Block in{kDevice, size, 4};
    const Block out{GPUWIRE_MEMORY_POOL, size};
    const Block both{kDevice, size};
    streams[0].copy(in, source);
    reducer.allreduce(in.data(), out.data(), count, MPI_UNSIGNED, MPI_SUM, streams[0]);
    streams[1].copy(both, source);
    reducer.allreduce(MPI_IN_PLACE, both.data(), count, MPI_UNSIGNED, MPI_SUM, streams[1]);
    streams[1].synchronize();
    reducer.check();
    for (const Block* result : {&out, &both}) {
      std::vector<unsigned> got(count);
      runtime::copy(got.data(), result->data(), size);
      EXPECT_TRUE(got == wanted) << count;
    }
  }
  EXPECT_TRUE(fails(GPUWIRE_ERR_UNSUPPORTED, "gpuwire_allreduce", [&] {
    reducer.allreduce(nullptr, nullptr, 0, MPI_DOUBLE_INT, MPI_MAXLOC, streams[0]);
  }));
}

TEST_P(Streams, ASlowProducerNeedsNoHostSynchronization) {
  const gpuwire::Queue queue{context(), {next()}};
  const Stream stream;
  const Owned word = runtime::allocate(GPUWIRE_MEMORY_PINNED, 4);
  std::atomic<uint32_t>& go = *new (word.get()) std::atomic<uint32_t>{0};
  Block source{kDevice, 100 * KiB};
  const Block out{kDevice, source.size()};
  const Block in{kDevice, source.size()};
  const Block result{kDevice, source.size()};
  source.fill(rank());
  const gpuwire::Memory spare = context().alloc(8);
  GW_CU(cuStreamWaitValue32, stream, address_of(&go), 1, CU_STREAM_WAIT_VALUE_GEQ);
  stream.copy(out, source);
  queue.group(ring(out, in), stream);
  stream.copy(result, in);
  EXPECT_EQ(driver().cuStreamQuery(stream), CUDA_ERROR_NOT_READY);
  const std::jthread producer{[&] {
    std::this_thread::sleep_for(std::chrono::milliseconds{20 * rank()});
    go = 1;
  }};
  runtime::allocate(kDevice, 1 * MiB);  // Its free waits for the whole GPU, inside the driver.
  stream.synchronize();
  EXPECT_TRUE(result.holds(previous()));
}

TEST_P(Streams, ChunksOnManyStreamsFromARankThatRunsAhead) {
  const gpuwire::Queue queue{context(), {next()}};
  const std::array<Stream, 40> streams;
  Block block{kDevice, 40 * 41 / 2 * 101};
  block.fill(rank());
  barrier();
  if (rank() == 1) std::this_thread::sleep_for(std::chrono::milliseconds{30});
  std::byte* chunk = block.data();
  for (size_t i = 0; i < streams.size(); chunk += ++i * 101) {
    if (rank() == 0) queue.send(chunk, (i + 1) * 101, 1, streams[i]);
    if (rank() == 1) queue.recv(chunk, (i + 1) * 101, 0, streams[i]);
  }
  for (const Stream& stream : streams) stream.synchronize();
  EXPECT_TRUE(block.holds(rank() == 1 ? 0 : rank()));
}

TEST_P(Streams, AMismatchIsReportedAndReleasesEveryStream) {
  for (const size_t size : {size_t{8}, 2 * MiB}) {
    const gpuwire::Queue queue{context(), {next()}};
    const Stream stream;
    const Block block{kDevice, size + 1};
    // Nobody sends what the first receive waits for, unless the failure reaches it.
    if (rank() == 0) queue.send(block.data(), size, 1, stream);
    if (rank() != 1) queue.recv(block.data(), 1, next(), stream);
    barrier();
    if (rank() == 1) queue.recv(block.data(), size + 1, 0, stream);
    stream.synchronize();
    EXPECT_TRUE(fails(rank() == 1 ? GPUWIRE_ERR_TRUNCATED : GPUWIRE_ERR_PEER,
                      rank() == 1 ? "rank 0 differs in size" : "has failed",
                      [&] { queue.check(); }));
  }
}

TEST_P(Streams, ANeighbourLearnsOfAMismatchNoLaterThanOfItsBytes) {
  const gpuwire::Queue queue{context(), {next()}};
  const Stream stream;
  const Block block{kDevice, 1000};
  // Each of these may already return the error.
  if (rank() == 0) gpuwire_queue_send(queue.get(), block.data(), 500, 1, stream);
  if (rank() == 1) gpuwire_queue_recv(queue.get(), block.data(), 1000, 0, stream);
  if (rank() == 1) gpuwire_queue_send(queue.get(), block.data(), 1000, 0, stream);
  if (rank() == 0) gpuwire_queue_recv(queue.get(), block.data(), 1000, 1, stream);
  stream.synchronize();
  // Through a proxy, the bytes may overtake the error.
  if (rank() == 0 && context().counter("proxy_puts") == 0) {
    EXPECT_EQ(gpuwire_queue_check(queue.get()), GPUWIRE_ERR_PEER);
  }
  EXPECT_TRUE(eventually([&] { return gpuwire_queue_check(queue.get()) != GPUWIRE_SUCCESS; }));
}

TEST_P(Streams, APlanOfRandomTypes) {
  std::mt19937_64 random{5};
  std::deque<TypedBlock> blocks;
  std::vector<std::unique_ptr<Type>> types;
  std::vector<gpuwire_piece> pieces;
  for (int i = 0; i < 12; ++i) {
    const MPI_Datatype type = *types.emplace_back(
        new Type{random_type(random, i % 4)});  // NOLINT(modernize-make-unique): not movable.
    const int shift = i % 3;
    pieces.push_back(
        {GPUWIRE_SEND, behind(-shift), blocks.emplace_back(kDevice, type, 3, i).origin(), 3, type});
    pieces.push_back({GPUWIRE_RECEIVE, behind(shift),
                      blocks.emplace_back(kDevice, type, 3, 99).origin(), 3, type});
  }
  const gpuwire::Plan plan{context(), pieces};
  EXPECT_EQ(route_name(plan.route(next())), gpu_route_to(next()));
  const Stream stream;
  plan.start(stream);
  plan.finish(stream);
  stream.synchronize();
  for (size_t i = 0; i < blocks.size(); i += 2)
    EXPECT_TRUE(blocks[i + 1].holds(blocks[i].packed()));
}

TEST_P(Streams, TwoLivePlansOverlapAndOneOutlivesTheOther) {
  std::array out{Block{kDevice, 70 * KiB}, Block{kDevice, 1000}};
  const std::array in{Block{kDevice, out[0].size()}, Block{kDevice, out[1].size()}};
  const std::array<Stream, 2> streams;
  std::array<std::optional<gpuwire::Plan>, 2> plans;
  for (const int i : {0, 1}) {
    plans[i] = ring_plan(out[i], in[i]);
    for (const int peer : {previous(), next()})
      EXPECT_EQ(route_name(plans[i]->route(peer)), gpu_route_to(peer));
  }
  const auto step = [&](int number, const std::vector<int>& order) {
    const auto seed = [&](int i, int sender) { return 100 * sender + 2 * number + i; };
    for (const int i : order) out[i].fill(seed(i, rank()));
    for (const int i : order) plans[i]->start(streams[i]);
    for (const int i : order) plans[i]->finish(streams[i]);
    for (const Stream& stream : streams) stream.synchronize();
    for (const int i : order) {
      plans[i]->check();
      EXPECT_TRUE(in[i].holds(seed(i, previous()))) << "plan " << i << ", step " << number;
    }
  };
  // Neighbours start the two in different orders.
  for (int number = 0; number < 4; ++number)
    step(number, {(rank() + number) % 2, (rank() + number + 1) % 2});
  plans[0].reset();
  step(4, {1});
}

TEST_P(Streams, TwoStepsOfAPlanAreInFlight) {
  std::array sources{Block{kDevice, 70 * KiB}, Block{kDevice, 70 * KiB}};
  const std::array results{Block{kDevice, 70 * KiB}, Block{kDevice, 70 * KiB}};
  const Block out{kDevice, 70 * KiB};
  const Block in{kDevice, 70 * KiB};
  const gpuwire::Plan plan = ring_plan(out, in);
  const Stream stream;
  for (const int round : {0, 10, 20}) {
    for (const int i : {0, 1}) sources[i].fill(100 * rank() + round + i);
    for (const Block& source : sources) {
      stream.copy(out, source);
      plan.start(stream);
    }
    EXPECT_TRUE(fails(GPUWIRE_ERR_ARGUMENT, "two steps", [&] { plan.start(stream); }));
    for (const Block& result : results) {
      plan.finish(stream);
      stream.copy(result, in);
    }
    plan.start(stream);  // So the next round begins in the other slot.
    plan.finish(stream);
    stream.synchronize();
    plan.check();
    for (const int i : {0, 1}) EXPECT_TRUE(results[i].holds(100 * previous() + round + i));
  }
}

TEST_P(Streams, AllreducesOfDifferentSizesAreReported) {
  for (const size_t count : {size_t{0}, size_t{2}, 50 * KiB}) {
    const gpuwire::Reducer reducer{context()};
    const Stream stream;
    const Block block{kDevice, (count + 1) * sizeof(int)};
    // A rank that comes late already gets the error here.
    gpuwire_reducer_allreduce(reducer.get(), MPI_IN_PLACE, block.data(), rank() == 0 ? 1 : count,
                              MPI_INT, MPI_SUM, stream);
    stream.synchronize();
    EXPECT_TRUE(
        eventually([&] { return gpuwire_reducer_check(reducer.get()) != GPUWIRE_SUCCESS; }));
    EXPECT_GT(sum_over_ranks(gpuwire_reducer_check(reducer.get()) == GPUWIRE_ERR_TRUNCATED), 0);
  }
}

TEST_P(Streams, TheCountersCoverThem) {
  Block out{kDevice, 1000};
  const Block in{kDevice, out.size()};
  const gpuwire::Queue queue{context(), {next()}};
  const gpuwire::Plan plan = ring_plan(out.fill(rank()), in);
  const Stream stream;
  queue.group(ring(out, in), stream);
  plan.start(stream);
  plan.finish(stream);
  stream.synchronize();
  barrier();
  EXPECT_TRUE(in.holds(previous()));
  EXPECT_EQ(context().counter("stream_calls"), 3);
  EXPECT_EQ(context().counter("stream_bytes"), 2 * out.size());
  const std::string transport = queue.route(next()).transport;
  EXPECT_EQ(context().counter("proxy_puts"), transport == "ipc" || transport == "shm" ? 0 : 2);
}

TEST_P(Streams, BadInputFailsOnAllRanksAndNamesThePiece) {
  const Block out{kDevice, 100};
  const Block in{kDevice, rank() == 1 ? size_t{99} : 100};
  EXPECT_TRUE(fails(
      GPUWIRE_ERR_ARGUMENT,
      "rank 1: the plans disagree: piece 1 here receives 99 bytes, but piece 0 of rank 0 sends 100",
      [&] { ring_plan(out, in); }));
  const Block host{rank() == 1 ? kPageable : kDevice, 100};
  EXPECT_TRUE(fails(GPUWIRE_ERR_ARGUMENT, "rank 1: piece 1: the buffer is pageable",
                    [&] { ring_plan(out, host); }));
  const gpuwire::Queue queue{context(), {next()}};
  EXPECT_TRUE(fails(GPUWIRE_ERR_ARGUMENT, "not a peer",
                    [&] { queue.send(out.data(), 1, rank(), nullptr); }));
  EXPECT_TRUE(fails(GPUWIRE_ERR_ARGUMENT, "past the end",
                    [&] { queue.send(out.data(), 4 * MiB, next(), nullptr); }));
  EXPECT_TRUE(fails(GPUWIRE_ERR_ARGUMENT, "Was it negative",
                    [&] { queue.send(out.data(), SIZE_MAX, next(), nullptr); }));
  EXPECT_TRUE(fails(GPUWIRE_ERR_ARGUMENT, "null pointer",
                    [&] { queue.send(nullptr, 1, next(), nullptr); }));
  EXPECT_TRUE(fails(GPUWIRE_ERR_ARGUMENT, "no step", [&] { ring_plan(out, out).finish(nullptr); }));
}

/// Every cell holds its place in the whole grid, so a ghost cell shows where it came from.
TEST_P(Streams, HalosInOneToThreeDimensions) {
  for (const auto& [dimensions, width, corners] :
       {std::tuple{1, 3, 0}, {2, 2, 0}, {3, 1, 1}, {3, 2, 1}}) {
    std::array<int, 3> shape{0, dimensions > 1 ? 0 : 1, dimensions > 2 ? 0 : 1};
    const std::array periodic{1, 0, 1};
    std::array<int, 3> place{};
    MPI_Comm cartesian = MPI_COMM_NULL;
    MPI_Dims_create(ranks(), dimensions, shape.data());
    MPI_Cart_create(MPI_COMM_WORLD, dimensions, shape.data(), periodic.data(), 1, &cartesian);
    MPI_Cart_coords(cartesian, rank_in(cartesian), dimensions, place.data());
    const std::array cells{5, dimensions > 1 ? 4 : 1, dimensions > 2 ? 3 : 1};
    const std::array pad{width, dimensions > 1 ? width : 0, dimensions > 2 ? width : 0};
    const auto field = [&, corners = corners](int number, bool with_ghosts) {
      std::vector<int> values;
      for (int x = -pad[0]; x < cells[0] + pad[0]; ++x) {
        for (int y = -pad[1]; y < cells[1] + pad[1]; ++y) {
          for (int z = -pad[2]; z < cells[2] + pad[2]; ++z) {
            int value = number;
            int outside = 0;
            bool exists = true;
            for (int axis = 0; axis < 3; ++axis) {
              const int local = std::array{x, y, z}[axis];
              const int length = cells[axis] * shape[axis];
              const int global = place[axis] * cells[axis] + local;
              outside += local < 0 || local >= cells[axis] ? 1 : 0;
              exists = exists && (periodic[axis] != 0 || (global >= 0 && global < length));
              value = value * 100 + (global + length) % length;
            }
            values.push_back(
                outside == 0 || (with_ghosts && exists && (outside == 1 || corners != 0)) ? value
                                                                                          : -1);
          }
        }
      }
      return values;
    };
    const size_t size = field(0, false).size() * sizeof(int);
    const std::array blocks{Block{kDevice, size}, Block{kDevice, size}};
    const std::array<void*, 2> fields{blocks[0].data(), blocks[1].data()};
    for (const int i : {0, 1}) runtime::copy(fields[i], field(i, false).data(), size);
    const gpuwire::Plan plan{
        context(), cartesian, {{5, 4, 3}, width, corners, MPI_INT, 2, fields.data()}};
    const Stream stream;
    plan.start(stream);
    plan.finish(stream);
    stream.synchronize();
    for (const int i : {0, 1}) {
      std::vector<int> actual(size / sizeof(int));
      runtime::copy(actual.data(), fields[i], size);
      EXPECT_EQ(actual, field(i, true)) << dimensions << " dimensions";
    }
    MPI_Comm_free(&cartesian);
  }
}

}  // namespace

INSTANTIATE_FOR_ALL_SETUPS(Streams);

}  // namespace gw::test
