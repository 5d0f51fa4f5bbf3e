// Work on streams that is captured in CUDA graphs, over every setup.
#include "support/stream_fixture.hpp"
#include "tools/common/pattern.hpp"

namespace gw::test {
namespace {

#define GW_GRAPH_FUNCTIONS(X) \
  X(cuStreamBeginCapture)     \
  X(cuStreamEndCapture)       \
  X(cuGraphInstantiateWithFlags) X(cuGraphLaunch) X(cuGraphDestroy) X(cuGraphExecDestroy)

class Graph {
 public:
  Graph(const Stream& stream, const std::function<void()>& work) : stream_{stream} {
    const SharedLibrary library{"libcuda.so.1"};
    GW_GRAPH_FUNCTIONS(GW_BIND_FUNCTION)
    CUgraph graph = nullptr;
    EXPECT_EQ(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_SUCCESS);
    work();
    EXPECT_EQ(cuStreamEndCapture(stream, &graph), CUDA_SUCCESS);
    EXPECT_EQ(cuGraphInstantiateWithFlags(&runnable_, graph, 0), CUDA_SUCCESS);
    EXPECT_EQ(cuGraphDestroy(graph), CUDA_SUCCESS);
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() { EXPECT_EQ(cuGraphExecDestroy(runnable_), CUDA_SUCCESS); }

  void launch(int times) const {
    for (int i = 0; i < times; ++i) ASSERT_EQ(cuGraphLaunch(runnable_, stream_), CUDA_SUCCESS);
  }

 private:
  GW_GRAPH_FUNCTIONS(GW_DECLARE_FUNCTION)
  CUstream stream_;
  CUgraphExec runnable_ = nullptr;
};

/// Steps before a capture, replays, and steps between them. Returns their number.
int mix_steps_and_replays(const Stream& stream, const std::function<void()>& step) {
  step();
  const Graph graph{stream, step};
  graph.launch(5);
  step();
  // Ranks need not agree on which steps are replays.
  rank() == 0 ? graph.launch(1) : step();
  graph.launch(3);
  stream.synchronize();
  return 11;
}

TEST_P(Streams, AGraphReplaysAStep) {
  const auto steps = static_cast<int>(from_environment("TEST_STEPS", 41));
  Block out{kDevice, 1000};
  const Block in{kDevice, out.size()};
  const gpuwire::Plan plan = ring_plan(out.fill(rank()), in);
  const Stream stream;
  const Graph graph{stream, [&] {
                      plan.start(stream);
                      plan.finish(stream);
                      stream.copy(out, in);
                    }};
  graph.launch(steps);
  stream.synchronize();
  plan.check();
  EXPECT_TRUE(in.holds(behind(steps)));
}

TEST_P(Streams, AGraphHoldsHalfAStep) {
  Block out{kDevice, 1000};
  const Block in{kDevice, out.size()};
  const gpuwire::Plan plan = ring_plan(out.fill(rank()), in);
  const Stream stream;
  const Graph start{stream, [&] { plan.start(stream); }};
  for (int step = 0; step < 3; ++step) {
    start.launch(1);
    plan.finish(stream);
    stream.copy(out, in);
  }
  stream.synchronize();
  plan.check();
  EXPECT_TRUE(in.holds(behind(3)));
}

TEST_P(Streams, AGraphReplaysAQueue) {
  for (const size_t size : {size_t{1000}, 1 * MiB + 70}) {
    Block out{kDevice, size};
    const Block in{kDevice, size};
    const gpuwire::Queue queue{context(), {next()}};
    EXPECT_EQ(route_name(queue.route(next())), gpu_route_to(next()));
    const Stream stream;
    out.fill(rank());
    const int steps = mix_steps_and_replays(stream, [&] {
      queue.group(ring(out, in), stream);
      stream.copy(out, in);
    });
    queue.check();
    EXPECT_TRUE(in.holds(behind(steps)));
  }
}

TEST_P(Streams, AGraphReplaysAnAllreduce) {
  for (const size_t count : {size_t{5}, 256 * KiB + 1}) {
    const gpuwire::Reducer reducer{context()};
    const Block block{kDevice, count * sizeof(unsigned)};
    std::vector<unsigned> values(count, rank() + 1);
    runtime::copy(block.data(), values.data(), block.size());
    const Stream stream;
    const int steps = mix_steps_and_replays(stream, [&] {
      reducer.allreduce(MPI_IN_PLACE, block.data(), count, MPI_UNSIGNED, MPI_SUM, stream);
    });
    reducer.check();
    unsigned wanted = ranks() * (ranks() + 1) / 2;
    for (int step = 1; step < steps; ++step) wanted *= ranks();
    runtime::copy(values.data(), block.data(), block.size());
    EXPECT_TRUE(values == std::vector(count, wanted)) << count;
  }
}

TEST_P(Streams, AGraphReplaysAChannel) {
  constexpr size_t kSize = 6000;
  const Block buffer{kDevice, 2 * kSize};
  const Range out = buffer.range().part(0, kSize);
  tools::fill_pattern(out, rank());
  const gpuwire::Channel channel = ring_channel(buffer);
  const Stream stream;
  const int steps = mix_steps_and_replays(stream, [&] {
    channel.put_signal(next(), kSize, 0, kSize, stream);
    channel.wait(previous(), 1, stream);
    GW_CU(cuMemcpyAsync, out.begin(), out.begin() + kSize, kSize, stream);
    channel.put_signal(previous(), 0, 0, 0, stream);  // It may write again.
    channel.wait(next(), 1, stream);
  });
  channel.check();
  EXPECT_EQ(tools::first_mismatch(out, behind(steps)), std::nullopt);
}

}  // namespace
}  // namespace gw::test
