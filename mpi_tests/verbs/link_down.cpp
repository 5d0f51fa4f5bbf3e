// For the Soft-RoCE guests: takes rank 0's link down in mid-transfer. The MPI and its launcher lose
// the link too, so each rank writes the error that it gets to <folder>/<rank> and exits by itself.
// Usage: link_down FOLDER INTERFACE
#include <gpuwire/gpuwire.hpp>

#include <cstdlib>
#include <fstream>
#include <string>
#include <thread>

int main(int argc, char** argv) {
  int rank = 0;
  if (argc != 3 || MPI_Init(&argc, &argv) != MPI_SUCCESS ||
      MPI_Comm_rank(MPI_COMM_WORLD, &rank) != MPI_SUCCESS) {
    return 2;
  }
  const gpuwire::Context context{MPI_COMM_WORLD};
  std::vector<char> buffer(size_t{4} << 20);
  try {
    for (int round = 0;; ++round) {
      gpuwire::Request request = rank == 0 ? context.isend(buffer.data(), buffer.size(), 1)
                                           : context.irecv(buffer.data(), buffer.size(), 0);
      if (rank == 0 && round == 1) {
        const uint64_t before = context.counter("verbs.wire_bytes");
        while (context.counter("verbs.wire_bytes") == before) request.test();
        if (std::system((std::string{"ip link set "} + argv[2] + " down").c_str()) != 0)
          std::_Exit(2);
      }
      request.wait();
    }
  } catch (const gpuwire::Error& error) {
    std::ofstream{argv[1] + ("/" + std::to_string(rank))} << error.what() << '\n';
    std::this_thread::sleep_for(
        std::chrono::minutes{1});  // An exit would have mpirun end the peer.
    std::_Exit(0);
  }
}
