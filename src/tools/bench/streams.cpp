// Cases for queues, channels, plans and the reducer.
#include <gpuwire/stream.hpp>

#include "tools/bench/cases.hpp"
#include "tools/bench/kernels.hpp"
#include "tools/bench/stream_timing.hpp"

namespace gw::tools {
namespace {

void messages(const gpuwire::Context& context, cudaStream_t stream) {
  const int peer = 1 - rank();
  const Owned memory = runtime::allocate(GPUWIRE_MEMORY_DEVICE, kLargestOnStream);
  std::byte* buffer = memory.get();
  {
    const gpuwire::Queue queue{context, {peer}};
    time_messages(
        "queue", buffer, stream, [&](size_t size) { queue.send(buffer, size, peer, stream); },
        [&](size_t size) { queue.recv(buffer, size, peer, stream); });
  }
  {
    const gpuwire::Channel channel{context, {peer}, buffer, kLargestOnStream};
    time_messages(
        "channel", buffer, stream,
        [&](size_t size) { channel.put_signal(peer, 0, 0, size, stream); },
        [&](size_t) { channel.wait(peer, 1, stream); });
    time_puts_in_kernel("channel", buffer, [&](int trips) {
      launch_round_trips(channel.device(peer), reinterpret_cast<uint64_t*>(buffer), trips,
                         rank() == 0, stream);
    });
  }
  if (!mpi_supports_cuda()) return;
  const auto send = [&](size_t size) {
    cuda(cudaStreamSynchronize(stream));
    mpi(MPI_Send(buffer, static_cast<int>(size), MPI_BYTE, peer, 0, MPI_COMM_WORLD));
  };
  time_messages("mpi", buffer, stream, send, [&](size_t size) {
    mpi(MPI_Recv(buffer, static_cast<int>(size), MPI_BYTE, peer, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE));
  });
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
  report(kName, "plan-and-sync", time_collective([&] {
           plan.start(stream);
           plan.finish(stream);
           cuda(cudaStreamSynchronize(stream));
         }));
  require_right(!first_mismatch({in.get(), kSize}, 1 - rank()), kName);
}

}  // namespace

void stream_cases() {
  const gpuwire::Context context{MPI_COMM_WORLD};
  const Stream stream = new_stream();
  messages(context, stream.get());
  many_pieces(context, stream.get());
}

void stream_collective_cases() {
  const gpuwire::Context context{MPI_COMM_WORLD};
  const gpuwire::Reducer reducer{context};
  const Stream stream = new_stream();
  const Owned in = runtime::allocate(GPUWIRE_MEMORY_DEVICE, kLargestOnStream);
  const Owned out = runtime::allocate(GPUWIRE_MEMORY_DEVICE, kLargestOnStream);
  time_allreduce("reducer", in.get(), out.get(), [&](size_t count) {
    reducer.allreduce(in.get(), out.get(), count, MPI_FLOAT, MPI_SUM, stream.get());
  });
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
