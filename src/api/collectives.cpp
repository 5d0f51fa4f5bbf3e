// Collectives.
#include <gpuwire/collective.h>

#include "api/call.hpp"

namespace gw {
namespace {

/// Starts the MPI's own form of one of the calls below.
int start_in_mpi(const CollectiveCall& call, MPI_Comm comm, MPI_Request* request) {
  const Operand& in = call.in;
  const Operand& out = call.out;
  const void* from = call.in_place ? MPI_IN_PLACE : in.data;
  void* to = pointer_to(address_of(out.data));
  MPI_Datatype type = in.blocks > 0 ? in.type : out.type;
  const auto n = static_cast<int>(in.count);
  const auto m = static_cast<int>(out.count);
  const int* counts = out.counts.data<int>();
  const int* places = out.places.data<int>();
  switch (call.kind) {
    case CollectiveCall::bcast:
      return PMPI_Ibcast(to, m, type, call.root, comm, request);
    case CollectiveCall::allgather:
      return counts == nullptr
                 ? PMPI_Iallgather(from, n, type, to, m, out.type, comm, request)
                 : PMPI_Iallgatherv(from, n, type, to, counts, places, out.type, comm, request);
    case CollectiveCall::alltoall: {
      const Operand& sent = call.in_place ? out : in;
      return counts == nullptr
                 ? PMPI_Ialltoall(from, n, type, to, m, out.type, comm, request)
                 : PMPI_Ialltoallv(from, sent.counts.data<int>(), sent.places.data<int>(), type, to,
                                   counts, places, out.type, comm, request);
    }
    case CollectiveCall::reduce:
      return PMPI_Ireduce(from, to, n, type, call.op, call.root, comm, request);
    case CollectiveCall::allreduce:
      return PMPI_Iallreduce(from, to, n, type, call.op, comm, request);
    default:
      return PMPI_Ireduce_scatter(from, to, in.counts.data<int>(), type, call.op, comm, request);
  }
}

/// Without a request, waits. describe(self) gives the call.
template <class Describe>
gpuwire_result start(const char* name, gpuwire_context context, gpuwire_request* request,
                     const Describe& describe) {
  return guarded(name, [&] {
    gpuwire_request own = nullptr;
    gpuwire_request& started = request != nullptr ? *request : own;
    started = nullptr;
    started = locked(context, [&](Context& state) {
      CollectiveCall call = checked(describe(CallRanks{state.team->rank(), state.team->size()}));
      const auto on_copies = [types = call.keep_types()](const CollectiveCall& staged,
                                                         MPI_Comm comm, MPI_Request* in_mpi) {
        return start_in_mpi(staged, comm, in_mpi);
      };
      return hand_out(state, state.worker().make<Collective>(state.team, name, call, on_copies));
    });
    if (request == nullptr) wait_all({&own, 1}, nullptr);
  });
}

}  // namespace

}  // namespace gw

using namespace gw;
using In = const void*;
using Type = MPI_Datatype;

gpuwire_result gpuwire_bcast(gpuwire_context context, void* buffer, size_t count, Type type,
                             int root, gpuwire_request* request) {
  return start(__func__, context, request, [&](CallRanks self) {
    return calls::bcast(self, buffer, narrowed(count), type, root);
  });
}

gpuwire_result gpuwire_allgather(gpuwire_context context, In in, void* out, size_t count, Type type,
                                 gpuwire_request* request) {
  return start(__func__, context, request, [&](CallRanks self) {
    return calls::allgather(self, in, narrowed(count), type, out, narrowed(count), type);
  });
}

gpuwire_result gpuwire_allgatherv(gpuwire_context context, In in, void* out, const int* counts,
                                  const int* displacements, Type type, gpuwire_request* request) {
  return start(__func__, context, request, [&](CallRanks self) {
    return calls::allgatherv(self, in, (&required(counts, "counts"))[self.rank], type, out, counts,
                             displacements, type);
  });
}

gpuwire_result gpuwire_alltoall(gpuwire_context context, In in, void* out, size_t count, Type type,
                                gpuwire_request* request) {
  return start(__func__, context, request, [&](CallRanks self) {
    return calls::alltoall(self, in, narrowed(count), type, out, narrowed(count), type);
  });
}

gpuwire_result gpuwire_alltoallv(gpuwire_context context, In in, const int* in_counts,
                                 const int* in_displacements, void* out, const int* out_counts,
                                 const int* out_displacements, Type type,
                                 gpuwire_request* request) {
  return start(__func__, context, request, [&](CallRanks self) {
    return calls::alltoallv(self, in, in_counts, in_displacements, type, out, out_counts,
                            out_displacements, type);
  });
}

gpuwire_result gpuwire_reduce(gpuwire_context context, In in, void* out, size_t count, Type type,
                              MPI_Op op, int root, gpuwire_request* request) {
  return start(__func__, context, request, [&](CallRanks self) {
    return calls::reduce(self, in, out, narrowed(count), type, op, root);
  });
}

gpuwire_result gpuwire_allreduce(gpuwire_context context, In in, void* out, size_t count, Type type,
                                 MPI_Op op, gpuwire_request* request) {
  return start(__func__, context, request, [&](CallRanks self) {
    return calls::allreduce(self, in, out, narrowed(count), type, op);
  });
}

gpuwire_result gpuwire_reduce_scatter(gpuwire_context context, In in, void* out, const int* counts,
                                      Type type, MPI_Op op, gpuwire_request* request) {
  return start(__func__, context, request, [&](CallRanks self) {
    return calls::reduce_scatter(self, in, out, counts, type, op);
  });
}
