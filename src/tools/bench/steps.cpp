// Messages between a program's own kernels and waits, in plain MPI on two ranks.
#include "tools/bench/cases.hpp"
#include "tools/bench/kernels.hpp"
#include "tools/bench/stream_timing.hpp"

namespace gw::tools {
namespace {

void compute_then_message(cudaStream_t stream) {
  const Owned memory = runtime::allocate(GPUWIRE_MEMORY_DEVICE, 8);
  auto* word = reinterpret_cast<uint64_t*>(memory.get());
  const auto receive = [&] {
    mpi(MPI_Recv(word, 8, MPI_BYTE, 1 - rank(), 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
  };
  for (const int microseconds : {0, 20, 100}) {
    for (const bool whole_gpu : {false, true}) {
      const std::string name = cat("kernel of ", microseconds, " us and ",
                                   whole_gpu ? "device" : "stream", " sync then 8 B");
      uint64_t sends = 0;
      runtime::copy(word, &sends, sizeof sends);
      const auto send = [&] {
        launch_compute(word, 1, microseconds, stream);
        cuda(whole_gpu ? cudaDeviceSynchronize() : cudaStreamSynchronize(stream));
        mpi(MPI_Send(word, 8, MPI_BYTE, 1 - rank(), 0, MPI_COMM_WORLD));
        ++sends;
      };
      report(name, "mpi", ping_pong(send, receive));
      uint64_t value = 0;
      runtime::copy(&value, word, sizeof value);
      require_right(value == 2 * sends, name);
    }
  }
}

/// As in a solver that splits a grid of 2048 floats across by rows.
void jacobi(cudaStream_t stream) {
  constexpr const char* kName = "jacobi step";
  constexpr int kRow = 8 * KiB;
  const Owned grid = runtime::allocate(GPUWIRE_MEMORY_DEVICE, size_t{5} * kRow);
  const auto row = [&](size_t i) { return Range{grid.get() + i * kRow, kRow}; };
  std::array<std::vector<std::byte>, 2> on_host{std::vector<std::byte>(kRow),
                                                std::vector<std::byte>(kRow)};
  const auto swap = [](void* out, void* in) {
    mpi(MPI_Sendrecv(out, kRow, MPI_BYTE, 1 - rank(), 0, in, kRow, MPI_BYTE, 1 - rank(), 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE));
  };
  for (const bool by_hand : {false, true}) {
    for (size_t i = 0; i < 4; ++i) fill_pattern(row(i), rank() + (i < 2 ? 0 : 7));
    const auto step = [&] {
      launch_compute(reinterpret_cast<uint64_t*>(row(4).data), 1, 0, stream);
      cuda(cudaDeviceSynchronize());
      for (size_t i = 0; i < 2; ++i) {
        if (by_hand) cuda(cudaMemcpy(on_host[0].data(), row(i).data, kRow, cudaMemcpyDefault));
        by_hand ? swap(on_host[0].data(), on_host[1].data()) : swap(row(i).data, row(2 + i).data);
        if (by_hand) cuda(cudaMemcpy(row(2 + i).data, on_host[1].data(), kRow, cudaMemcpyDefault));
      }
      float norm = 1;
      mpi(MPI_Allreduce(MPI_IN_PLACE, &norm, 1, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD));
    };
    report(kName, by_hand ? "by-hand" : "mpi", time_rounds(step).median);
    require_right(!first_mismatch(row(3), 1 - rank()), kName);
  }
}

/// The worst case for a kernel that stays: the number of messages differs each time.
void sync_after_messages() {
  const Owned memory = runtime::allocate(GPUWIRE_MEMORY_DEVICE, 16);
  int round = 0;
  const auto messages = [&] {
    for (int i = 3 + round++ % 5; i > 0; --i) {
      mpi(MPI_Sendrecv(memory.get(), 8, MPI_BYTE, 1 - rank(), 0, memory.get() + 8, 8, MPI_BYTE,
                       1 - rank(), 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
    }
  };
  report("device sync after messages", "mpi",
         time_rounds([] { cuda(cudaDeviceSynchronize()); }, 300, messages).p90);
}

void packing() {
  constexpr const char* kName = "pack 128 blocks of 64 B";
  const Owned memory = runtime::allocate(GPUWIRE_MEMORY_DEVICE, 32 * KiB);
  MPI_Datatype made = MPI_DATATYPE_NULL;
  GW_MPI(Type_vector, 128, 64, 128, MPI_BYTE, &made);
  const OwnedType type{made};
  fill_pattern({memory.get(), 16 * KiB}, 1);
  report(kName, "mpi", time_rounds([&] {
                         int position = 0;
                         mpi(MPI_Pack(memory.get(), 1, type.get(), memory.get() + 16 * KiB, 8 * KiB,
                                      &position, MPI_COMM_WORLD));
                       }).median);
  require_right(!first_mismatch({memory.get() + 16 * KiB, 64}, 1), kName);
}

}  // namespace

void step_cases() {
  const Stream stream = new_stream();
  compute_then_message(stream.get());
  jacobi(stream.get());
  sync_after_messages();
  packing();
}

}  // namespace gw::tools
