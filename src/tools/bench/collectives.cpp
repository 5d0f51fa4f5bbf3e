// Collectives in plain MPI, on any number of ranks.
#include <algorithm>

#include "tools/bench/cases.hpp"

namespace gw::tools {
namespace {

constexpr size_t kLargest = 64 * MiB;

float element(const Owned& buffer, size_t index) {
  float value = 0;
  runtime::copy(&value, buffer.get() + index * sizeof value, sizeof value);
  return value;
}

}  // namespace

void collective_cases() {
  const int ranks = size_of(MPI_COMM_WORLD);
  const Owned in = runtime::allocate(GPUWIRE_MEMORY_DEVICE, kLargest);
  const Owned out = runtime::allocate(GPUWIRE_MEMORY_DEVICE, kLargest);
  const std::vector<float> own(kLargest / sizeof(float), static_cast<float>(rank() + 1));
  MPI_Datatype type = MPI_FLOAT;
  runtime::copy(in.get(), own.data(), kLargest);
  // `last` must end up at the end of the output's `blocks` blocks.
  const auto time = [&](const char* kind, size_t size, int blocks, int last, const auto& call) {
    const auto count = static_cast<int>(size / sizeof(float));
    const std::string name = cat(kind, " of ", ranks, " ranks ", size);
    runtime::copy(out.get(), own.data(), size * blocks);
    report(name, "mpi", time_collective([&] { mpi(call(count)); }));
    require_right(element(out, size_t{1} * count * blocks - 1) == static_cast<float>(last), name);
  };
  for (const size_t size : {size_t{8}, 4 * KiB, 64 * KiB, 1 * MiB, 8 * MiB, kLargest}) {
    time("allreduce", size, 1, ranks * (ranks + 1) / 2, [&](int n) {
      return MPI_Allreduce(in.get(), out.get(), n, type, MPI_SUM, MPI_COMM_WORLD);
    });
    time("bcast", size, 1, 1,
         [&](int n) { return MPI_Bcast(out.get(), n, type, 0, MPI_COMM_WORLD); });
    if (size * ranks > kLargest) continue;
    time("scan", size, 1, (rank() + 1) * (rank() + 2) / 2,
         [&](int n) { return MPI_Scan(in.get(), out.get(), n, type, MPI_SUM, MPI_COMM_WORLD); });
    time("gather", size, ranks, rank() == 0 ? ranks : rank() + 1, [&](int n) {
      return MPI_Gather(in.get(), n, type, out.get(), n, type, 0, MPI_COMM_WORLD);
    });
    time("scatter", size, 1, 1, [&](int n) {
      return MPI_Scatter(in.get(), n, type, out.get(), n, type, 0, MPI_COMM_WORLD);
    });
    time("allgather", size, ranks, ranks, [&](int n) {
      return MPI_Allgather(in.get(), n, type, out.get(), n, type, MPI_COMM_WORLD);
    });
    time("alltoall", size, ranks, ranks, [&](int n) {
      return MPI_Alltoall(in.get(), n, type, out.get(), n, type, MPI_COMM_WORLD);
    });
  }
}

void host_collective_cases() {
  const std::vector<float> in(MiB / sizeof(float));
  std::vector<float> out(in.size());
  for (const size_t size : {size_t{8}, MiB}) {
    const auto count = static_cast<int>(size / sizeof(float));
    const std::string end = cat(" of ", size_of(MPI_COMM_WORLD), " ranks ", size);
    for (const bool bare : kTurns) {
      const char* method = bare ? "bare" : "mpi";
      report("host allreduce" + end, method, time_collective([&] {
               mpi((bare ? PMPI_Allreduce : MPI_Allreduce)(in.data(), out.data(), count, MPI_FLOAT,
                                                           MPI_SUM, MPI_COMM_WORLD));
             }));
      report(
          "host bcast" + end, method, time_collective([&] {
            mpi((bare ? PMPI_Bcast : MPI_Bcast)(out.data(), count, MPI_FLOAT, 0, MPI_COMM_WORLD));
          }));
    }
  }
}

}  // namespace gw::tools
