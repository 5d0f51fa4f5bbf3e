// What a step on a stream costs between nodes.
#include "doubles/hca/controls.hpp"
#include "dual/interposed.hpp"
#include "support/stream_fixture.hpp"

namespace gw::test {
namespace {

using Cost = std::map<std::string, uint64_t>;

/// The emulated GPU ends the process if the proxy thread calls CUDA.
class StreamCounts : public Streams {
 protected:
  static constexpr uint64_t kSteps = 8;

  Cost totals() const {
    Cost all{{"launches", emulated::gpu_controls()->launches},
             {"copies", emulated::gpu_controls()->copies},
             {"MPI messages", mpi_messages_so_far()},
             {"MPI polls by the proxy", mpi_polls_of_proxy_so_far()},
             {"registrations", context().counter("registrations")},
             {"proxy puts", context().counter("proxy_puts")}};
    if (is_verbs()) {
      const soft_hca::Controls& hca = *soft_hca::controls();
      all.insert({{"writes", hca.writes}, {"reads", hca.reads}, {"sends", hca.sends}});
    }
    return all;
  }

  /// For each step. What is not named is 0.
  void expect_cost(Cost wanted, uint64_t writes, const std::function<void()>& step) {
    if (is_verbs()) wanted["writes"] = writes;
    const Cost before = totals();
    barrier();
    for (uint64_t i = 0; i < kSteps; ++i) step();
    stream_.synchronize();
    // The last credit may follow the last kernel.
    EXPECT_TRUE(eventually([&] {
      return !is_verbs() || totals()["writes"] >= before.at("writes") + kSteps * writes;
    }));
    for (const auto& [name, total] : totals())
      EXPECT_EQ(total - before.at(name), kSteps * wanted[name]) << name;
    barrier();
  }

  static bool is_verbs() { return GetParam().name.starts_with("verbs"); }

  const Stream stream_;
};

TEST_P(StreamCounts, AStepOfAPlanIsOneWriteItsSignalAndACredit) {
  Block out{kDevice, 52 * KiB};
  const Block in{kDevice, out.size()};
  std::vector<gpuwire_piece> pieces;
  for (size_t offset = 0; offset < out.size(); offset += KiB) {
    pieces.push_back({GPUWIRE_SEND, next(), out.data() + offset, KiB, MPI_BYTE});
    pieces.push_back({GPUWIRE_RECEIVE, previous(), in.data() + offset, KiB, MPI_BYTE});
  }
  out.fill(rank());
  const gpuwire::Plan plan{context(), pieces};
  EXPECT_EQ(route_name(plan.route(next())), gpu_route_to(next()));
  // Each half is a wait of the stream and a kernel.
  expect_cost({{"launches", 4}, {"proxy puts", 1}}, 3, [&] {
    plan.start(stream_);
    plan.finish(stream_);
  });
  EXPECT_TRUE(in.holds(previous()));
}

TEST_P(StreamCounts, APutWithSignalIsOneWriteAndItsSignal) {
  Block buffer{kDevice, 4 * KiB};
  const gpuwire::Channel channel = ring_channel(buffer.fill(rank()));
  EXPECT_EQ(route_name(channel.route(next())), gpu_route_to(next()));
  // Through host memory there is also a credit for every two puts.
  const bool rdma = channel.route(next()).path == GPUWIRE_PATH_RDMA;
  expect_cost({{"launches", 4}, {"proxy puts", 2}}, rdma ? 4 : 5, [&] {
    for (int trip = 0; trip < 2; ++trip) {
      if (rank() == 1) channel.wait(0, 1, stream_);
      channel.put_signal(next(), 0, 0, buffer.size(), stream_);
      if (rank() == 0) channel.wait(1, 1, stream_);
    }
  });
  EXPECT_TRUE(buffer.holds(0));
}

INSTANTIATE_FOR_ALL_SETUPS(StreamCounts);

}  // namespace
}  // namespace gw::test
