#include "core/staged_call.hpp"

namespace gw {
namespace {

const char* cause_and_cure(StagedCall::Cause cause) {
  switch (cause) {
    case StagedCall::reduction:
      return "the GPU lacks this operation on this datatype. Use a pair that docs/collectives.md "
             "lists.";
    case StagedCall::switched_off:
      return "GPUWIRE_GPU_COLLECTIVES is off. Unset it.";
    case StagedCall::communicator:
      return "the communicator is an intercommunicator, has ranks of another job, or was made by "
             "a PMPI call. Use an ordinary intracommunicator within one job.";
    case StagedCall::no_shadow:
      return "the communicator has no shadow communicator. Make it with a blocking call while the "
             "ranks hold fewer than 64 others, or use a blocking collective over all its ranks.";
    case StagedCall::no_agreement:
      return "some rank cannot do its part on the GPU, usually because it holds host memory. Keep "
             "each rank's buffers on one GPU; docs/collectives.md lists the rarer causes.";
    case StagedCall::file:
      return "the MPI reads and writes files only from host memory. Pass a host buffer, which the "
             "program can copy while it computes.";
    case StagedCall::buffered_send:
      return "the attached buffer is host memory. Use MPI_Send or MPI_Isend.";
    case StagedCall::replace:
      return "there is no room in GPU scratch for a copy of what is sent. Use MPI_Sendrecv with "
             "two buffers, or raise GPUWIRE_GPU_LIMIT.";
    case StagedCall::other_job:
      return "the receiver is a rank of another job. Start both ranks with one mpirun.";
    case StagedCall::host_sender:
      return "a message from host memory lands on the host first. Send it from GPU memory, or "
             "receive it into host memory.";
    case StagedCall::packing:
      return "its two buffers are not on one GPU. Put both there, or send with the datatype.";
    case StagedCall::external_packing:
      return "only the MPI converts to and from an external representation. Use MPI_Pack and "
             "MPI_Unpack.";
    case StagedCall::local_reduction:
      return "the GPU lacks this operation, or the buffers are not on one GPU. Put both there, and "
             "use a pair that docs/collectives.md lists.";
    case StagedCall::host_window:
      return "the target is host memory, which only the MPI reaches. Put the window in GPU memory, "
             "or pass a host buffer.";
    case StagedCall::partitioned:
      return "only the MPI matches partitioned calls. Use a persistent send and receive for each "
             "partition.";
  }
  return "";
}

}  // namespace

void report_staged(Worker& worker, const StagedCall& call, size_t bytes) {
  {
    const WorkerLock lock{worker};
    worker.counters.staged_calls[call.name].add(bytes);
  }
  const auto text = [&] {
    return cat(call.name, " copies GPU data through the host: ", cause_and_cure(call.cause));
  };
  if (worker.settings.strict)
    throw Error{GPUWIRE_ERR_UNSUPPORTED, text(), " GPUWIRE_STRICT forbids the copy."};
  if (first_time(call.name)) log(LogLevel::warn, text());
}

}  // namespace gw
