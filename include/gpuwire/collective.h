/* gpuwire: collectives over all the ranks of a context.
 *
 * Each has the meaning of the MPI function of its name, MPI_IN_PLACE included, and the ranks must
 * call them in one order. With a NULL `request` a call blocks. Otherwise finish the request with
 * gpuwire_wait, and until then leave the buffers and the arrays alone. A count is in elements, and
 * at most INT_MAX.
 *
 * If every rank holds GPU memory, the data stays on the GPUs, and all ranks and all runs get the
 * same bits. Otherwise, and for reductions that the GPU cannot do, the MPI works on host copies. */
#ifndef GPUWIRE_COLLECTIVE_H
#define GPUWIRE_COLLECTIVE_H

#include <gpuwire/gpuwire.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

gpuwire_result gpuwire_bcast(gpuwire_context context, void* buffer, size_t count, MPI_Datatype type,
                             int root, gpuwire_request* request);
/* `count` is that of one rank's block. */
gpuwire_result gpuwire_allgather(gpuwire_context context, const void* in, void* out, size_t count,
                                 MPI_Datatype type, gpuwire_request* request);
/* This rank gives counts[rank] elements. */
gpuwire_result gpuwire_allgatherv(gpuwire_context context, const void* in, void* out,
                                  const int* counts, const int* displacements, MPI_Datatype type,
                                  gpuwire_request* request);
gpuwire_result gpuwire_alltoall(gpuwire_context context, const void* in, void* out, size_t count,
                                MPI_Datatype type, gpuwire_request* request);
gpuwire_result gpuwire_alltoallv(gpuwire_context context, const void* in, const int* in_counts,
                                 const int* in_displacements, void* out, const int* out_counts,
                                 const int* out_displacements, MPI_Datatype type,
                                 gpuwire_request* request);

gpuwire_result gpuwire_reduce(gpuwire_context context, const void* in, void* out, size_t count,
                              MPI_Datatype type, MPI_Op op, int root, gpuwire_request* request);
gpuwire_result gpuwire_allreduce(gpuwire_context context, const void* in, void* out, size_t count,
                                 MPI_Datatype type, MPI_Op op, gpuwire_request* request);
gpuwire_result gpuwire_reduce_scatter(gpuwire_context context, const void* in, void* out,
                                      const int* counts, MPI_Datatype type, MPI_Op op,
                                      gpuwire_request* request);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
