// Collectives, blocking and not.
#include "plugin/collective_buffers.hpp"
#include "plugin/wrap.hpp"

namespace gw::plugin {
namespace {

/// The communicator is the last of the `Arity` parameters that both forms have.
template <size_t Arity>
int collective(const auto& describe, auto call, auto... parameters) {
  std::tuple all{parameters...};
  MPI_Request* request = nullptr;
  if constexpr (sizeof...(parameters) > Arity) request = std::get<Arity>(all);
  const auto prepare = [&]<size_t... I>(Stage & stage, std::index_sequence<I...>) {
    describe(stage, std::get<I>(all)...);
  };
  return staged(
      call.name, Blame::comm(std::get<Arity - 1>(all)), request,
      [&](Stage& stage) { prepare(stage, std::make_index_sequence<Arity>{}); },
      [&] { return std::apply(call, all); });
}

}  // namespace
}  // namespace gw::plugin

using namespace gw::plugin;

// clang-format off
#define GW_HANDLER(arity, describe) \
  [](auto... p) { return collective<arity>([](auto&... q) { buffers::describe(q...); }, p...); }
#define GW_COLLECTIVE(blocking, arity, nonblocking, with_request, describe) \
  GW_WRAP_COUNTED(blocking, arity, GW_HANDLER(arity, describe))             \
  GW_WRAP_COUNTED(nonblocking, with_request, GW_HANDLER(arity, describe))

GW_COLLECTIVE(Bcast,                5, Ibcast,                 6, bcast)
GW_COLLECTIVE(Gather,               8, Igather,                9, gather)
GW_COLLECTIVE(Gatherv,              9, Igatherv,              10, gatherv)
GW_COLLECTIVE(Scatter,              8, Iscatter,               9, scatter)
GW_COLLECTIVE(Scatterv,             9, Iscatterv,             10, scatterv)
GW_COLLECTIVE(Allgather,            7, Iallgather,             8, allgather)
GW_COLLECTIVE(Allgatherv,           8, Iallgatherv,            9, allgatherv)
GW_COLLECTIVE(Alltoall,             7, Ialltoall,              8, alltoall)
GW_COLLECTIVE(Alltoallv,            9, Ialltoallv,            10, alltoallv)
GW_COLLECTIVE(Alltoallw,            9, Ialltoallw,            10, alltoallw)
GW_COLLECTIVE(Reduce,               7, Ireduce,                8, reduce)
GW_COLLECTIVE(Allreduce,            6, Iallreduce,             7, allreduce)
GW_COLLECTIVE(Scan,                 6, Iscan,                  7, allreduce)
GW_COLLECTIVE(Exscan,               6, Iexscan,                7, exscan)
GW_COLLECTIVE(Reduce_scatter,       6, Ireduce_scatter,        7, reduce_scatter)
GW_COLLECTIVE(Reduce_scatter_block, 6, Ireduce_scatter_block,  7, reduce_scatter_block)
GW_COLLECTIVE(Neighbor_allgather,   7, Ineighbor_allgather,    8, neighbor_allgather)
GW_COLLECTIVE(Neighbor_allgatherv,  8, Ineighbor_allgatherv,   9, neighbor_allgatherv)
GW_COLLECTIVE(Neighbor_alltoall,    7, Ineighbor_alltoall,     8, neighbor_alltoall)
GW_COLLECTIVE(Neighbor_alltoallv,   9, Ineighbor_alltoallv,   10, neighbor_alltoallv)
GW_COLLECTIVE(Neighbor_alltoallw,   9, Ineighbor_alltoallw,   10, neighbor_alltoallw)
// clang-format on
