// The calls of collective.h for C++. Each returns at once; to block, call wait() on its result.
#ifndef GPUWIRE_COLLECTIVE_HPP
#define GPUWIRE_COLLECTIVE_HPP

#include <gpuwire/collective.h>

#include <gpuwire/gpuwire.hpp>

namespace gpuwire {

[[nodiscard]] inline Request bcast(const Context& context, void* buffer, size_t count,
                                   MPI_Datatype type, int root) {
  return detail::start(gpuwire_bcast, context.get(), buffer, count, type, root);
}

[[nodiscard]] inline Request allgather(const Context& context, const void* in, void* out,
                                       size_t count, MPI_Datatype type) {
  return detail::start(gpuwire_allgather, context.get(), in, out, count, type);
}

[[nodiscard]] inline Request allgatherv(const Context& context, const void* in, void* out,
                                        const int* counts, const int* displacements,
                                        MPI_Datatype type) {
  return detail::start(gpuwire_allgatherv, context.get(), in, out, counts, displacements, type);
}

[[nodiscard]] inline Request alltoall(const Context& context, const void* in, void* out,
                                      size_t count, MPI_Datatype type) {
  return detail::start(gpuwire_alltoall, context.get(), in, out, count, type);
}

[[nodiscard]] inline Request alltoallv(const Context& context, const void* in, const int* in_counts,
                                       const int* in_displacements, void* out,
                                       const int* out_counts, const int* out_displacements,
                                       MPI_Datatype type) {
  return detail::start(gpuwire_alltoallv, context.get(), in, in_counts, in_displacements, out,
                       out_counts, out_displacements, type);
}

[[nodiscard]] inline Request reduce(const Context& context, const void* in, void* out, size_t count,
                                    MPI_Datatype type, MPI_Op op, int root) {
  return detail::start(gpuwire_reduce, context.get(), in, out, count, type, op, root);
}

[[nodiscard]] inline Request allreduce(const Context& context, const void* in, void* out,
                                       size_t count, MPI_Datatype type, MPI_Op op) {
  return detail::start(gpuwire_allreduce, context.get(), in, out, count, type, op);
}

[[nodiscard]] inline Request reduce_scatter(const Context& context, const void* in, void* out,
                                            const int* counts, MPI_Datatype type, MPI_Op op) {
  return detail::start(gpuwire_reduce_scatter, context.get(), in, out, counts, type, op);
}

}  // namespace gpuwire
#endif
