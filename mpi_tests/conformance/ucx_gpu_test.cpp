// The UCX transport on registered GPU memory. The library takes this route only with an HCA, so
// the transport is driven directly, over whatever UCX has.
#include "memory/buffer.hpp"
#include "support/support.hpp"
#include "transport/ucx/ucx.hpp"

namespace gw::test {
namespace {

TEST(UcxOnGpuMemory, MovesRegisteredMemory) {
  SKIP_WITHOUT_GPU();
  if (emulated::gpu_controls() != nullptr || error_of(ucx_facts) || !ucx_facts().has_cuda) {
    GTEST_SKIP() << "needs a real GPU and a UCX with CUDA support";
  }
  const Communicator comm = Communicator::duplicate(MPI_COMM_WORLD);
  Control control{comm, true};
  Counters counters;
  Gpus gpus{counters};
  Block block{kDevice, 3 * MiB, 5};
  block.fill(rank());
  const Buffer buffer = check_buffer(block.data(), block.size(), gpus);
  const auto transport = open_ucx(control);
  const auto region = transport->register_range({buffer.allocation.range, kDevice, buffer.gpu});

  Piece piece{1 - rank(), 42, buffer.range, kDevice, buffer.gpu, region.get()};
  Ticket ticket{piece.id, {}};
  bool started = rank() == 1;
  control.listen(Topic::grant, [&](int, Bytes bytes) {
    transport->send(piece, take<Ticket>(bytes));
    started = true;
  });
  if (rank() == 1) {
    transport->receive(piece, ticket);
    control.post(0, Topic::grant, ticket);
  }
  bool done = false;
  EXPECT_TRUE(eventually([&] {
    control.flush();
    control.poll();
    transport->progress(Clock::now());
    return done = done || (started && transport->test(piece));
  }));
  EXPECT_TRUE(block.holds(0));
  while (!control.try_close()) {
  }
}

}  // namespace
}  // namespace gw::test
