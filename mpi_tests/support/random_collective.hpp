// Seeded random collectives, with the host MPI's result on host memory as reference.
#pragma once

#include <random>

#include "support/support.hpp"

namespace gw::test {

/// The arguments of one, in elements of MPI_UNSIGNED.
struct Arguments {
  enum Kind {
    bcast,
    allgather,
    allgatherv,
    alltoall,
    alltoallv,
    reduce,
    allreduce,
    reduce_scatter,
    kKinds,  ///< Those that the library has too.
    gatherv = kKinds,
    scatterv,
    scan,
    exscan,
    kKindsOfMpi
  };

  Kind kind;
  const void* in;
  void* out;
  int count;
  std::vector<int> in_counts, in_places, out_counts, out_places;
  MPI_Op op;
  int root;
};

/// Ranks that give one seed get matching calls.
class RandomCollective {
 public:
  /// Collective: it works out the right result. With `mixed`, one rank holds host memory.
  RandomCollective(uint64_t seed, MPI_Comm comm, bool mixed = false, int kinds = Arguments::kKinds);

  const Arguments& arguments() const { return arguments_; }
  /// True if a GPU takes part, and every rank has bytes.
  bool must_run_on_gpu() const { return must_run_on_gpu_; }
  /// Through the functions of mpi.h. Without a request, it blocks.
  int call(MPI_Request* request) const;
  testing::AssertionResult is_right() const;

 private:
  uint64_t seed_;
  MPI_Comm comm_;
  Arguments arguments_{};
  bool must_run_on_gpu_ = false;
  std::optional<Block> in_;
  std::optional<Block> out_;
  std::vector<std::byte> wanted_;
};

}  // namespace gw::test
