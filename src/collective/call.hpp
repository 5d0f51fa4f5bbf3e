// The arguments of a collective, in one form for all kinds.
#pragma once

#include "collective/reduce_op.hpp"
#include "collective/schedule.hpp"
#include "collective/stage.hpp"

namespace gw {

/// A buffer argument: some blocks of elements. Without `places` they follow each other.
struct Operand {
  const void* data = nullptr;
  MPI_Datatype type = MPI_DATATYPE_NULL;
  int blocks = 0;  ///< 0 if this rank does not use it.
  MPI_Count count = 0;
  CountArray counts{};
  CountArray places{};
  const MPI_Datatype* types = nullptr;  ///< One for each block. The places are then in bytes.

  /// Unless it has `counts` without `places`.
  Typed block(int i) const;

  /// Calls visit(place, count) for each block.
  template <class Visit>
  void for_each_block(const Visit& visit) const {
    MPI_Count next = 0;
    for (int i = 0; i < blocks; ++i) {
      const MPI_Count length = counts.given() ? counts[i] : count;
      visit(places.given() ? places[i] : next, length);
      next += length;
    }
  }
};

/// This rank's place among those of a call.
struct CallRanks {
  int rank;
  int size;
  int remote_size = 0;  ///< Of an intercommunicator.
  /// The neighbours in a topology.
  int sources = 0;
  int destinations = 0;

  int peers() const { return remote_size > 0 ? remote_size : size; }
  bool is_root(int root) const { return root == (remote_size > 0 ? MPI_ROOT : rank); }
  /// True if it sends to the root, or receives from it. In one group, the root does too.
  bool is_leaf(int root) const { return remote_size == 0 || root >= 0; }
};

struct CollectiveCall {
  // clang-format off
  enum Kind : uint8_t {
    bcast, allgather, alltoall, gather, scatter, neighbor,
    reduce, allreduce, reduce_scatter, scan, exscan
  };
  // clang-format on

  Kind kind;
  CallRanks self;
  Operand in;  ///< In place, a reduction's lies in the output buffer; the others have none.
  Operand out;
  bool in_place = false;
  int root = 0;
  MPI_Op op = MPI_OP_NULL;

  const char* name() const;
  bool reduces() const { return kind >= reduce; }
  bool scans() const { return kind >= scan; }
  /// Within one group: why MPI would refuse it, as far as that is plain; otherwise null.
  const char* fault() const;
  /// Empty unless it is a reduction that the GPU can do.
  std::optional<kernel::ReduceOp> reduce_op() const;
  /// Replaces derived types with copies, which the result owns: the program may free its own as
  /// soon as a call returns.
  std::vector<std::shared_ptr<void>> keep_types();
  /// Throws if a block starts in GPU memory, but cannot be a buffer.
  void check_blocks(Gpus& gpus) const;
  /// Points the operands that are in GPU memory at host copies, with their types and places.
  void move_to(Stage& stage);
};

/// Each takes the parameters of the MPI function, without the communicator.
namespace calls {

using Type = MPI_Datatype;
using Count = MPI_Count;
using In = const void*;
using Types = const MPI_Datatype*;

CollectiveCall bcast(CallRanks self, In data, Count count, Type type, int root);
CollectiveCall allgather(CallRanks self, In in, Count n, Type t, In out, Count m, Type u);
CollectiveCall allgatherv(CallRanks self, In in, Count n, Type t, In out, CountArray m,
                          CountArray at, Type u);
CollectiveCall alltoall(CallRanks self, In in, Count n, Type t, In out, Count m, Type u);
CollectiveCall alltoallv(CallRanks self, In in, CountArray n, CountArray from, Type t, In out,
                         CountArray m, CountArray to, Type u);
CollectiveCall alltoallw(CallRanks self, In in, CountArray n, CountArray from, Types t, In out,
                         CountArray m, CountArray to, Types u);
CollectiveCall gather(CallRanks self, In in, Count n, Type t, In out, Count m, Type u, int root);
CollectiveCall gatherv(CallRanks self, In in, Count n, Type t, In out, CountArray m, CountArray at,
                       Type u, int root);
CollectiveCall scatter(CallRanks self, In in, Count n, Type t, In out, Count m, Type u, int root);
CollectiveCall scatterv(CallRanks self, In in, CountArray n, CountArray at, Type t, In out, Count m,
                        Type u, int root);

CollectiveCall neighbor_allgather(CallRanks self, In in, Count n, Type t, In out, Count m, Type u);
CollectiveCall neighbor_allgatherv(CallRanks self, In in, Count n, Type t, In out, CountArray m,
                                   CountArray at, Type u);
CollectiveCall neighbor_alltoall(CallRanks self, In in, Count n, Type t, In out, Count m, Type u);
CollectiveCall neighbor_alltoallv(CallRanks self, In in, CountArray n, CountArray from, Type t,
                                  In out, CountArray m, CountArray to, Type u);
CollectiveCall neighbor_alltoallw(CallRanks self, In in, CountArray n, CountArray from, Types t,
                                  In out, CountArray m, CountArray to, Types u);

CollectiveCall scan(CallRanks self, In in, In out, Count n, Type t, MPI_Op op);
CollectiveCall exscan(CallRanks self, In in, In out, Count n, Type t, MPI_Op op);
CollectiveCall reduce(CallRanks self, In in, In out, Count n, Type t, MPI_Op op, int root);
CollectiveCall allreduce(CallRanks self, In in, In out, Count n, Type t, MPI_Op op);
CollectiveCall reduce_scatter_block(CallRanks self, In in, In out, Count n, Type t, MPI_Op op);
CollectiveCall reduce_scatter(CallRanks self, In in, In out, CountArray n, Type t, MPI_Op op);

}  // namespace calls
}  // namespace gw
