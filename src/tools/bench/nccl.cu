// gpuwire-bench-nccl: the cases on streams, through NCCL.
#include <mpi.h>
#include <nccl.h>

#include "tools/bench/stream_timing.hpp"

namespace gw::tools {
namespace {

std::shared_ptr<void> allocate() {
  void* memory = nullptr;
  require_success(cudaMalloc(&memory, kLargestOnStream), "cudaMalloc");
  return {memory, cudaFree};
}

std::shared_ptr<ncclComm> connect(int rank, int ranks) {
  ncclUniqueId id{};
  if (rank == 0) require_success(ncclGetUniqueId(&id), "ncclGetUniqueId");
  require_success(MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD), "MPI_Bcast");
  ncclComm_t comm = nullptr;
  require_success(ncclCommInitRank(&comm, ranks, id, rank), "ncclCommInitRank");
  return {comm, ncclCommDestroy};
}

void cases(int rank, int ranks) {
  const auto comm = connect(rank, ranks);
  const Stream stream = new_stream();
  const auto in = allocate();
  const auto out = allocate();
  const auto transfer_by = [&](auto call) {
    return [&, call](size_t size) {
      require_success(call(in.get(), size, ncclInt8, 1 - rank, comm.get(), stream.get()),
                      "ncclSend or ncclRecv");
    };
  };
  if (ranks == 2)
    time_messages("nccl", in.get(), stream.get(), transfer_by(ncclSend), transfer_by(ncclRecv));
  time_allreduce("nccl", in.get(), out.get(), [&](size_t count) {
    require_success(
        ncclAllReduce(in.get(), out.get(), count, ncclFloat32, ncclSum, comm.get(), stream.get()),
        "ncclAllReduce");
  });
}

}  // namespace
}  // namespace gw::tools

int main(int argc, char** argv) {
  return gw::tools::run_peer(argc, argv, "gpuwire-bench-nccl", gw::tools::cases);
}
