// Cases for queues and plans, between two ranks.
#include <gpuwire/stream.hpp>

#include "tools/bench/cases.hpp"
#include "tools/bench/kernels.hpp"

namespace gw::tools {
namespace {

/// A round queues this many steps and then waits, as a solver does.
constexpr int kSteps = 100;

using Stream = std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)>;

Stream new_stream() {
  cudaStream_t stream = nullptr;
  cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

double time_steps(const std::function<void()>& step) {
  const auto round = [&] {
    for (int i = 0; i < kSteps; ++i) step();
    cuda(cudaDeviceSynchronize());
  };
  return time_rounds(round).median / kSteps;
}

void kernel_then_message(const gpuwire::Context& context, cudaStream_t stream) {
  constexpr const char* kName = "kernel then 8 B";
  const int peer = 1 - rank();
  const gpuwire::Queue queue{context, {peer}};
  const Owned memory = runtime::allocate(GPUWIRE_MEMORY_DEVICE, 8);
  auto* value = reinterpret_cast<uint64_t*>(memory.get());
  uint64_t expected = 0;
  runtime::copy(value, &expected, 8);
  const auto time = [&](const char* method, const auto& send, const auto& receive) {
    const auto step = [&] {
      if (peer == 0) receive();
      launch_increment(value, stream);
      send();
      if (peer == 1) receive();
      expected += 2;
    };
    report(kName, method, time_steps(step) / 2);
    uint64_t actual = 0;
    runtime::copy(&actual, value, 8);
    require_right(actual == expected, kName);
  };
  time(
      "queue", [&] { queue.send(value, 8, peer, stream); },
      [&] { queue.recv(value, 8, peer, stream); });
  if (!mpi_supports_cuda()) return;
  const auto send = [&] {
    cuda(cudaStreamSynchronize(stream));
    mpi(MPI_Send(value, 8, MPI_BYTE, peer, 0, MPI_COMM_WORLD));
  };
  time("mpi", send,
       [&] { mpi(MPI_Recv(value, 8, MPI_BYTE, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE)); });
}

void many_pieces(const gpuwire::Context& context, cudaStream_t stream) {
  constexpr const char* kName = "52 pieces of 4 KiB";
  constexpr size_t kSize = 52 * (4 * KiB);
  const Owned out = runtime::allocate(GPUWIRE_MEMORY_DEVICE, kSize);
  const Owned in = runtime::allocate(GPUWIRE_MEMORY_DEVICE, kSize);
  fill_pattern({out.get(), kSize}, rank());
  std::vector<gpuwire_piece> pieces;
  for (size_t offset = 0; offset < kSize; offset += 4 * KiB) {
    pieces.push_back({GPUWIRE_SEND, 1 - rank(), out.get() + offset, 4 * KiB, MPI_BYTE});
    pieces.push_back({GPUWIRE_RECEIVE, 1 - rank(), in.get() + offset, 4 * KiB, MPI_BYTE});
  }
  const gpuwire::Plan plan{context, pieces};
  report(kName, "plan", time_steps([&] {
           plan.start(stream);
           plan.finish(stream);
         }));
  require_right(!first_mismatch({in.get(), kSize}, 1 - rank()), kName);
}

}  // namespace

void stream_cases() {
  const gpuwire::Context context{MPI_COMM_WORLD};
  const Stream stream = new_stream();
  kernel_then_message(context, stream.get());
  many_pieces(context, stream.get());
}

/// Rank 1 receives chunks, computes on them and sends them back, each stage on its own stream.
void pipeline_cases() {
  constexpr const char* kName = "receive compute send 256 MiB";
  constexpr size_t kSize = 256 * MiB;
  constexpr size_t kChunk = 8 * MiB;
  const int peer = 1 - rank();
  const gpuwire::Context context{MPI_COMM_WORLD};
  const gpuwire::Queue queue{context, {peer}};
  const std::array streams{new_stream(), new_stream(), new_stream()};
  const Owned out = runtime::allocate(GPUWIRE_MEMORY_DEVICE, kSize);
  const Owned in = runtime::allocate(GPUWIRE_MEMORY_DEVICE, kSize);
  cudaEvent_t made = nullptr;
  cuda(cudaEventCreateWithFlags(&made, cudaEventDisableTiming));
  const std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)> event{made, cudaEventDestroy};
  const auto hand_over = [&](size_t from) {
    cuda(cudaEventRecord(made, streams[from].get()));
    cuda(cudaStreamWaitEvent(streams[from + 1].get(), made));
  };
  const auto time = [&](std::optional<double> compute) {
    const auto round = [&] {
      for (size_t offset = 0; offset < kSize; offset += kChunk) {
        const bool relays = compute && peer == 0;
        if (!relays) queue.send(out.get() + offset, kChunk, peer, streams[2].get());
        queue.recv(in.get() + offset, kChunk, peer, streams[0].get());
        if (!relays) continue;
        hand_over(0);
        launch_compute(reinterpret_cast<uint64_t*>(in.get() + offset), kChunk / 8,
                       *compute * kChunk / kSize, streams[1].get());
        hand_over(1);
        queue.send(in.get() + offset, kChunk, peer, streams[2].get());
      }
      cuda(cudaDeviceSynchronize());
      GW_MPI(Barrier, MPI_COMM_WORLD);
    };
    return time_rounds(round).median;
  };
  cuda(cudaMemset(out.get(), 0, kSize));
  launch_compute(reinterpret_cast<uint64_t*>(in.get()), 1, 0, nullptr);  // Loads the kernel.
  cuda(cudaDeviceSynchronize());
  const double stage = time(std::nullopt);
  report(kName, "stage", stage);
  report(kName, "queue", time(stage));
  uint64_t last = 0;
  runtime::copy(&last, in.get() + kSize - 8, 8);
  require_right(last == 1, kName);
}

}  // namespace gw::tools
