// The order in which a program starts and ends MPI, CUDA and gpuwire does not matter.
// These tests run in a process of their own, in which main() has picked no GPU.
#include <gpuwire/stream.h>

#include "support/setups.hpp"

namespace gw::test {
namespace {

std::string exchange(const gpuwire::Context& context, uint64_t seed) {
  Block out{kDevice, 1 * MiB};
  const Block in{kDevice, out.size()};
  const auto status = context.sendrecv(out.fill(seed).data(), out.size(), 1 - rank(), 0, in.data(),
                                       in.size(), 1 - rank(), 0);
  EXPECT_TRUE(in.holds(seed));
  return route_name(status.route);
}

TEST(Lifetime, AGpuMayBePickedAfterTheContext) {
  SKIP_WITHOUT_GPU();
  const emulated::GpuControls* controls = emulated::gpu_controls();
  const gpuwire::Context context = open_context();
  EXPECT_FALSE(runtime::has_context());
  EXPECT_TRUE(controls == nullptr || controls->contexts == 0);
  select_own_gpu();
  EXPECT_EQ(exchange(context, 1), "ipc/ipc");
  EXPECT_TRUE(controls == nullptr || controls->contexts == 1U << rank());
}

TEST(Lifetime, AFaultOnTheGpuEndsTheTransferAtBothEnds) {
  SKIP_WITHOUT_EMULATED_GPU();
  // The receiver copies from memory that can be exported, and otherwise the sender does.
  for (const auto& [kind, copier] : {std::pair{kDevice, 1}, {GPUWIRE_MEMORY_POOL, 0}}) {
    select_own_gpu();
    const gpuwire::Context context = open_context();
    const Block block{rank() == 0 ? kind : kDevice, 100 * KiB};
    emulated::gpu_controls()->fault_next_kernel = rank() == copier;
    EXPECT_TRUE(
        fails(rank() == copier ? GPUWIRE_ERR_CUDA : GPUWIRE_ERR_PEER, "ILLEGAL_ADDRESS", [&] {
          rank() == 0 ? context.send(block.data(), block.size(), 1)
                      : context.recv(block.data(), block.size(), 0);
        }));
    runtime::reset_gpu();
  }
}

TEST(Lifetime, AContextClosesAllItsQueuesAfterAFaultOnOneGpu) {
  SKIP_WITHOUT_EMULATED_GPU();
  select_own_gpu();
  gpuwire_context context = nullptr;
  ASSERT_EQ(gpuwire_context_create(MPI_COMM_WORLD, &context), GPUWIRE_SUCCESS);
  const int peer = 1 - rank();
  std::array<gpuwire_queue, 2> queues{};
  for (gpuwire_queue& queue : queues)
    ASSERT_EQ(gpuwire_queue_create(context, 1, &peer, &queue), GPUWIRE_SUCCESS);
  {
    const Block block{kDevice, 100 * KiB};
    emulated::gpu_controls()->fault_next_kernel = rank() == 1;
    const gpuwire_result result =
        rank() == 0 ? gpuwire_send(context, block.data(), block.size(), peer, 0, nullptr)
                    : gpuwire_recv(context, block.data(), block.size(), peer, 0, nullptr);
    EXPECT_NE(result, GPUWIRE_SUCCESS);
  }
  EXPECT_EQ(gpuwire_context_destroy(context), rank() == 1 ? GPUWIRE_ERR_CUDA : GPUWIRE_SUCCESS);
  for (gpuwire_queue queue : queues) EXPECT_EQ(gpuwire_queue_destroy(queue), GPUWIRE_SUCCESS);
  runtime::reset_gpu();
}

TEST(Lifetime, WorksAfterADeviceResetAndIsClosedByFinalize) {
  SKIP_WITHOUT_GPU();
  static const gpuwire::Context context = open_context();  // Destroyed after MPI_Finalize.
  for (const uint64_t seed : {1, 2}) {
    select_own_gpu();
    EXPECT_EQ(exchange(context, seed), "ipc/ipc");
    barrier();
    runtime::reset_gpu();
  }
}

}  // namespace
}  // namespace gw::test
