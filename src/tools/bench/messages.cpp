// Cases in plain MPI between two ranks.
#include <algorithm>
#include <numeric>
#include <random>

#include "tools/bench/cases.hpp"
#include "tools/bench/kernels.hpp"

namespace gw::tools {
namespace {

constexpr int kSide = 128;
constexpr int kCells = kSide * kSide * kSide;

/// The first element of every type here is the buffer's first, which is what gets checked.
void time_type(const char* name, std::byte* data, MPI_Datatype made) {
  const OwnedType type{made};
  const int peer = 1 - rank();
  fill_pattern({data, sizeof(double)}, rank());
  report(name, "mpi",
         ping_pong([&] { mpi(MPI_Send(data, 1, type.get(), peer, 0, MPI_COMM_WORLD)); },
                   [&] {
                     mpi(MPI_Recv(data, 1, type.get(), peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
                   }));
  require_right(!first_mismatch({data, sizeof(double)}, 0), name);
}

}  // namespace

void datatype_cases() {
  const Owned grid = runtime::allocate(GPUWIRE_MEMORY_DEVICE, kCells * sizeof(double));
  MPI_Datatype type = MPI_DATATYPE_NULL;
  for (const auto& [name, length] : {std::pair{"face contiguous", kSide * kSide},
                                     {"face of 128 blocks", kSide},
                                     {"face of 16384 blocks", 1}}) {
    mpi(MPI_Type_vector(kSide * kSide / length, length, length * kSide, MPI_DOUBLE, &type));
    time_type(name, grid.get(), type);
  }

  constexpr int kScattered = 100'000;
  std::vector<int> places(kCells);
  std::iota(places.begin(), places.end(), 0);
  std::shuffle(places.begin() + 1, places.end(), std::mt19937{1});
  mpi(MPI_Type_create_indexed_block(kScattered, 1, places.data(), MPI_DOUBLE, &type));
  time_type("100000 scattered doubles", grid.get(), type);

  const Owned table = runtime::allocate(GPUWIRE_MEMORY_DEVICE, kScattered * sizeof(int));
  const Owned packed = runtime::allocate(GPUWIRE_MEMORY_DEVICE, kScattered * sizeof(double));
  runtime::copy(table.get(), places.data(), kScattered * sizeof(int));
  const auto gather = [&](bool pack) {
    launch_gather(reinterpret_cast<double*>(grid.get()), reinterpret_cast<double*>(packed.get()),
                  reinterpret_cast<int*>(table.get()), kScattered, pack);
    cuda(cudaStreamSynchronize(nullptr));
  };
  const auto send = [&] {
    gather(true);
    mpi(MPI_Send(packed.get(), kScattered, MPI_DOUBLE, 1 - rank(), 0, MPI_COMM_WORLD));
  };
  const auto receive = [&] {
    mpi(MPI_Recv(packed.get(), kScattered, MPI_DOUBLE, 1 - rank(), 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE));
    gather(false);
  };
  report("100000 scattered doubles", "by-hand", ping_pong(send, receive));
}

void host_cases() {
  const int peer = 1 - rank();
  std::vector<char> buffer(1 * MiB);
  for (const bool bare : kTurns) {
    const char* method = bare ? "bare" : "mpi";
    for (const int size : {8, static_cast<int>(1 * MiB)}) {
      report(cat("host ", size_text(size)), method,
             ping_pong(
                 [&] {
                   mpi((bare ? PMPI_Send : MPI_Send)(buffer.data(), size, MPI_BYTE, peer, 0,
                                                     MPI_COMM_WORLD));
                 },
                 [&] {
                   mpi((bare ? PMPI_Recv : MPI_Recv)(buffer.data(), size, MPI_BYTE, peer, 0,
                                                     MPI_COMM_WORLD, MPI_STATUS_IGNORE));
                 }));
    }
    for (const int count : {1000, 10000}) {
      std::vector<MPI_Request> requests(count);
      const auto round = [&] {
        for (int i = 0; i < count; ++i) {
          mpi((bare ? PMPI_Irecv : MPI_Irecv)(&buffer[64 * i], 64, MPI_BYTE, peer, 0,
                                              MPI_COMM_WORLD, &requests[i]));
        }
        GW_MPI(Barrier, MPI_COMM_WORLD);
        for (int i = 0; i < count; ++i)
          mpi((bare ? PMPI_Send : MPI_Send)(&buffer.back() - 64, 64, MPI_BYTE, peer, 0,
                                            MPI_COMM_WORLD));
        mpi((bare ? PMPI_Waitall : MPI_Waitall)(count, requests.data(), MPI_STATUSES_IGNORE));
      };
      report(cat("each of ", count, " requests"), method, time_rounds(round).median / count);
    }
  }
}

}  // namespace gw::tools
