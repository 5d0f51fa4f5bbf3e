// Each rank passes numbers to the next, and then all sum what they got, from C++. The buffers are
// host memory so that it runs anywhere; the calls are the same for GPU memory.
#include <gpuwire/collective.hpp>

#include <cstdio>
#include <vector>

namespace {

bool run(int rank, int ranks) {
  constexpr size_t kCount = 100'000;
  constexpr size_t kSize = kCount * sizeof(double);
  const std::vector<double> out(kCount, rank + 1);
  std::vector<double> in(kCount);

  const gpuwire::Context context{MPI_COMM_WORLD};
  gpuwire::Request arrival = context.irecv(in.data(), kSize, GPUWIRE_ANY_SOURCE);
  context.send(out.data(), kSize, (rank + 1) % ranks);
  const gpuwire::Status status = arrival.wait();
  std::printf("%s: %s\n", gpuwire_path_name(status.route.path), status.route.reason);

  gpuwire::allreduce(context, MPI_IN_PLACE, in.data(), kCount, MPI_DOUBLE, MPI_SUM).wait();
  return in == std::vector<double>(kCount, ranks * (ranks + 1) / 2.0);
}

}  // namespace

int main(int argc, char** argv) {
  int rank = 0;
  int ranks = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const bool right = run(rank, ranks);
  MPI_Finalize();
  return right ? 0 : 1;
}
