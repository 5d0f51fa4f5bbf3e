// gpuwire-bench-nvshmem: the cases on streams and in a kernel, through NVSHMEM.
#include <mpi.h>
#include <nvshmem_host.h>

// After the host's header. The whole of nvshmem.h takes minutes to compile.
#include <device/nvshmem_defines.h>

#include "tools/bench/stream_timing.hpp"

namespace gw::tools {
namespace {

/// The two words that a ping-pong needs, in the symmetric heap.
struct Words {
  uint64_t* data;
  uint64_t* signal;
};

__global__ void round_trips(Words words, uint64_t signals, int trips, int rank) {
  for (int trip = 0; trip < trips; ++trip) {
    ++signals;
    if (rank == 1) nvshmem_signal_wait_until(words.signal, NVSHMEM_CMP_GE, signals);
    *words.data = 1 + *static_cast<volatile uint64_t*>(words.data);
    nvshmem_putmem_signal(words.data, words.data, sizeof *words.data, words.signal, signals,
                          NVSHMEM_SIGNAL_SET, 1 - rank);
    if (rank == 0) nvshmem_signal_wait_until(words.signal, NVSHMEM_CMP_GE, signals);
  }
}

template <class T>
std::shared_ptr<T> allocate() {
  auto* memory = static_cast<T*>(nvshmem_calloc(1, kLargestOnStream));
  require_success(memory == nullptr, "nvshmem_calloc");
  return {memory, nvshmem_free};
}

void ping_pongs(int rank, cudaStream_t stream) {
  const auto data = allocate<uint64_t>();
  const auto signal = allocate<uint64_t>();
  uint64_t sent = 0;
  uint64_t received = 0;
  // Which of the two operations is quicker depends on the size, so both are timed.
  for (const int operation : {NVSHMEM_SIGNAL_SET, NVSHMEM_SIGNAL_ADD}) {
    const auto send = [&](size_t size) {
      ++sent;
      nvshmemx_putmem_signal_on_stream(data.get(), data.get(), size, signal.get(),
                                       operation == NVSHMEM_SIGNAL_ADD ? 1 : sent, operation,
                                       1 - rank, stream);
    };
    time_messages("nvshmem", data.get(), stream, send, [&](size_t) {
      nvshmemx_signal_wait_until_on_stream(signal.get(), NVSHMEM_CMP_GE, ++received, stream);
    });
  }
  time_puts_in_kernel("nvshmem", data.get(), [&](int trips) {
    round_trips<<<1, 1, 0, stream>>>({data.get(), signal.get()}, sent, trips, rank);
    sent += trips;
  });
}

void allreduce(cudaStream_t stream) {
  const auto in = allocate<float>();
  const auto out = allocate<float>();
  time_allreduce("nvshmem", in.get(), out.get(), [&](size_t count) {
    require_success(
        nvshmemx_float_sum_reduce_on_stream(NVSHMEM_TEAM_WORLD, out.get(), in.get(), count, stream),
        "nvshmemx_float_sum_reduce_on_stream");
  });
}

void cases(int rank, int ranks) {
  const Stream stream = new_stream();
  MPI_Comm comm = MPI_COMM_WORLD;
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  attributes.mpi_comm = &comm;
  require_success(nvshmemx_init_attr(NVSHMEMX_INIT_WITH_MPI_COMM, &attributes),
                  "nvshmemx_init_attr");
  if (ranks == 2) ping_pongs(rank, stream.get());
  allreduce(stream.get());
  nvshmem_finalize();
}

}  // namespace
}  // namespace gw::tools

int main(int argc, char** argv) {
  return gw::tools::run_peer(argc, argv, "gpuwire-bench-nvshmem", gw::tools::cases);
}
