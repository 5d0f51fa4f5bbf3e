// Plain MPI on two ranks, where rank 1 comes so many milliseconds late.
#include <unistd.h>

#include <cstdio>
#include <thread>

#include "base/mpi.hpp"
#include "device/runtime.hpp"

int main(int argc, char** argv) {
  using namespace gw;
  constexpr int kSize = 100'000;
  MPI_Init(&argc, &argv);
  {
    const int rank = rank_in(MPI_COMM_WORLD);
    const Owned data = runtime::allocate(GPUWIRE_MEMORY_DEVICE, kSize);
    const Owned sums = runtime::allocate(GPUWIRE_MEMORY_DEVICE, kSize);
    const Owned blocks = runtime::allocate(GPUWIRE_MEMORY_DEVICE, 32);
    MPI_Bcast(data.get(), kSize, MPI_BYTE, 0, MPI_COMM_WORLD);
    std::printf("process %d\n", getpid());
    std::fflush(stdout);
    std::array<MPI_Request, 3> requests{};
    const auto swap = [&] {
      MPI_Ialltoall(blocks.get(), 8, MPI_BYTE, blocks.get() + 16, 8, MPI_BYTE, MPI_COMM_WORLD,
                    &requests[2]);
    };
    // Rank 1 agrees to this one, and then leaves its part undone for a while.
    if (rank == 1) swap();
    if (rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds{std::stoi(argv[1])});
    if (rank == 0) swap();
    std::array<int, 3> note{};
    MPI_Iallreduce(MPI_IN_PLACE, sums.get(), 100, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &requests[0]);
    if (rank == 0) {
      MPI_Isend(data.get(), kSize, MPI_BYTE, 1, 7, MPI_COMM_WORLD, &requests[1]);
      MPI_Recv(note.data(), 3, MPI_INT, MPI_ANY_SOURCE, 9, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } else {
      MPI_Irecv(data.get(), kSize, MPI_BYTE, 0, 7, MPI_COMM_WORLD, &requests[1]);
      MPI_Send(note.data(), 3, MPI_INT, 0, 9, MPI_COMM_WORLD);
    }
    MPI_Waitall(3, requests.data(), MPI_STATUSES_IGNORE);
  }
  return MPI_Finalize();
}
