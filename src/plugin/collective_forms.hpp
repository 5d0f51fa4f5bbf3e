// What the blocking, non-blocking and persistent forms of a collective share.
#pragma once

#include "collective/call.hpp"
#include "plugin/neighbors.hpp"
#include "plugin/staged.hpp"
#include "plugin/wrap.hpp"

namespace gw::plugin {

/// Where a collective has its parameters. The input is the first, displacements come just before
/// their type, and the communicator is the last of the `arity` that all forms have.
struct Shape {
  size_t arity;
  size_t out;
  size_t in_type;
  size_t out_type;
  bool among_neighbors = false;
};

/// The parameters of one call of an MPI function. `describe` is its function in gw::calls.
template <Shape kShape, auto describe, class Call, class... Parameters>
struct Invocation {
  static constexpr bool kAmongNeighbors = kShape.among_neighbors;

  Call call;
  std::tuple<Parameters...> all;

  MPI_Comm& comm() { return std::get<kShape.arity - 1>(all); }
  /// Not for a blocking form.
  MPI_Request*& request() { return std::get<sizeof...(Parameters) - 1>(all); }
  static constexpr bool blocks() { return sizeof...(Parameters) == kShape.arity; }
  int operator()() const { return std::apply(call, all); }

  CollectiveCall described(const CallRanks& ranks) const {
    return [&]<size_t... I>(std::index_sequence<I...>) {
      return describe(ranks, std::get<I>(all)...);
    }
    (std::make_index_sequence<kShape.arity - 1>{});
  }

  /// Passes the buffers, types and displacements of `changed` in place of the program's.
  void adopt(const CollectiveCall& changed) {
    const auto use = [](const Operand& operand, const Operand& other, auto& data, auto& places,
                        auto& type) {
      // The program may have freed a type that this rank does not use.
      const Operand& typed = operand.blocks > 0 ? operand : other;
      if constexpr (std::is_same_v<decltype(type), MPI_Datatype&>) {
        if (typed.blocks > 0) type = typed.type;
      } else if (typed.types != nullptr && (operand.blocks > 0 || data == MPI_IN_PLACE)) {
        type = typed.types;
      }
      if (operand.blocks == 0) return;
      if (data != MPI_IN_PLACE) data = pointer_to(address_of(operand.data));
      if constexpr (requires { *places; }) {
        if (operand.places.given()) places = operand.places.data<std::decay_t<decltype(*places)>>();
      }
    };
    use(changed.in, changed.out, std::get<0>(all), std::get<kShape.in_type - 1>(all),
        std::get<kShape.in_type>(all));
    use(changed.out, changed.in, std::get<kShape.out>(all), std::get<kShape.out_type - 1>(all),
        std::get<kShape.out_type>(all));
  }

  /// From now on it is a call on host copies of its GPU buffers.
  void move_to(Stage& stage) {
    int inter = 0;
    CallRanks ranks{};
    pass_on(PMPI_Comm_test_inter(comm(), &inter));
    pass_on(PMPI_Comm_rank(comm(), &ranks.rank));
    pass_on(PMPI_Comm_size(comm(), &ranks.size));
    if (inter != 0) pass_on(PMPI_Comm_remote_size(comm(), &ranks.remote_size));
    if (kAmongNeighbors) Neighbors{comm()}.count_into(ranks);
    CollectiveCall own = described(ranks);
    own.move_to(stage);
    if (!stage.empty()) adopt(own);
  }
};

/// Why the ranks of a communicator can do no collective together with gpuwire; otherwise empty.
/// That must not depend on anything that may differ between them.
inline std::optional<StagedCall::Cause> obstacle_on(MPI_Comm comm, bool needs_shadow, Team*& team) {
  if (running == nullptr || !running->teams().all().enabled()) return StagedCall::switched_off;
  if ((team = running->teams().of(comm)) == nullptr) return StagedCall::communicator;
  if (needs_shadow && team->shadow() == MPI_COMM_NULL) return StagedCall::no_shadow;
  return std::nullopt;
}

}  // namespace gw::plugin

// X(blocking name, non-blocking name, its function in gw::calls, the three arities, the positions)
// clang-format off
#define GW_FOR_COLLECTIVES(X) \
  X(Bcast,                Ibcast,                bcast,                5,  6,  7, 0, 2, 2) \
  X(Allgather,            Iallgather,            allgather,            7,  8,  9, 3, 2, 5) \
  X(Allgatherv,           Iallgatherv,           allgatherv,           8,  9, 10, 3, 2, 6) \
  X(Alltoall,             Ialltoall,             alltoall,             7,  8,  9, 3, 2, 5) \
  X(Alltoallv,            Ialltoallv,            alltoallv,            9, 10, 11, 4, 3, 7) \
  X(Alltoallw,            Ialltoallw,            alltoallw,            9, 10, 11, 4, 3, 7) \
  X(Gather,               Igather,               gather,               8,  9, 10, 3, 2, 5) \
  X(Gatherv,              Igatherv,              gatherv,              9, 10, 11, 3, 2, 6) \
  X(Scatter,              Iscatter,              scatter,              8,  9, 10, 3, 2, 5) \
  X(Scatterv,             Iscatterv,             scatterv,             9, 10, 11, 4, 3, 6) \
  X(Reduce,               Ireduce,               reduce,               7,  8,  9, 1, 3, 3) \
  X(Allreduce,            Iallreduce,            allreduce,            6,  7,  8, 1, 3, 3) \
  X(Reduce_scatter,       Ireduce_scatter,       reduce_scatter,       6,  7,  8, 1, 3, 3) \
  X(Reduce_scatter_block, Ireduce_scatter_block, reduce_scatter_block, 6,  7,  8, 1, 3, 3) \
  X(Scan,                 Iscan,                 scan,                 6,  7,  8, 1, 3, 3) \
  X(Exscan,               Iexscan,               exscan,               6,  7,  8, 1, 3, 3) \
  X(Neighbor_allgather,   Ineighbor_allgather,   neighbor_allgather,   7,  8,  9, 3, 2, 5, true) \
  X(Neighbor_allgatherv,  Ineighbor_allgatherv,  neighbor_allgatherv,  8,  9, 10, 3, 2, 6, true) \
  X(Neighbor_alltoall,    Ineighbor_alltoall,    neighbor_alltoall,    7,  8,  9, 3, 2, 5, true) \
  X(Neighbor_alltoallv,   Ineighbor_alltoallv,   neighbor_alltoallv,   9, 10, 11, 4, 3, 7, true) \
  X(Neighbor_alltoallw,   Ineighbor_alltoallw,   neighbor_alltoallw,   9, 10, 11, 4, 3, 7, true)

/// A handler for GW_WRAP that passes an Invocation to `run`.
#define GW_INVOKE(run, name, ...) [](auto call, auto... p) { \
    return run(::gw::plugin::Invocation<::gw::plugin::Shape{__VA_ARGS__}, ::gw::calls::name, \
                                        decltype(call), decltype(p)...>{call, {p...}}); }
// clang-format on
