#include "support/random_collective.hpp"

#include <numeric>

namespace gw::test {
namespace {

enum class Form { reference, blocking, started };

int make_call(const Arguments& a, MPI_Comm comm, Form form, MPI_Request* request) {
#define CALL(name, iname, ...)                               \
  (form == Form::reference  ? PMPI_##name(__VA_ARGS__, comm) \
   : form == Form::blocking ? MPI_##name(__VA_ARGS__, comm)  \
                            : MPI_##iname(__VA_ARGS__, comm, request))
  MPI_Datatype u = MPI_UNSIGNED;
  switch (a.kind) {
    case Arguments::bcast:
      return CALL(Bcast, Ibcast, a.out, a.count, u, a.root);
    case Arguments::allgather:
      return CALL(Allgather, Iallgather, a.in, a.count, u, a.out, a.count, u);
    case Arguments::allgatherv:
      return CALL(Allgatherv, Iallgatherv, a.in, a.out_counts[rank_in(comm)], u, a.out,
                  a.out_counts.data(), a.out_places.data(), u);
    case Arguments::alltoall:
      return CALL(Alltoall, Ialltoall, a.in, a.count, u, a.out, a.count, u);
    case Arguments::alltoallv:
      return CALL(Alltoallv, Ialltoallv, a.in, a.in_counts.data(), a.in_places.data(), u, a.out,
                  a.out_counts.data(), a.out_places.data(), u);
    case Arguments::reduce:
      return CALL(Reduce, Ireduce, a.in, a.out, a.count, u, a.op, a.root);
    case Arguments::allreduce:
      return CALL(Allreduce, Iallreduce, a.in, a.out, a.count, u, a.op);
    case Arguments::gatherv:
      return CALL(Gatherv, Igatherv, a.in, a.out_counts[rank_in(comm)], u, a.out,
                  a.out_counts.data(), a.out_places.data(), u, a.root);
    case Arguments::scatterv:
      return CALL(Scatterv, Iscatterv, a.in, a.out_counts.data(), a.out_places.data(), u, a.out,
                  a.out_counts[rank_in(comm)], u, a.root);
    case Arguments::scan:
      return CALL(Scan, Iscan, a.in, a.out, a.count, u, a.op);
    case Arguments::exscan:
      return CALL(Exscan, Iexscan, a.in, a.out, a.count, u, a.op);
    default:
      return CALL(Reduce_scatter, Ireduce_scatter, a.in, a.out, a.out_counts.data(), u, a.op);
  }
}

}  // namespace

RandomCollective::RandomCollective(uint64_t seed, MPI_Comm comm, bool mixed, int kinds)
    : seed_{seed}, comm_{comm} {
  std::mt19937_64 random{seed};
  const int size = size_of(comm);
  const int own = rank_in(comm);
  Arguments& a = arguments_;
  a.kind = static_cast<Arguments::Kind>(seed % kinds);
  const bool has_blocks = a.kind != Arguments::bcast && a.kind != Arguments::reduce &&
                          a.kind != Arguments::allreduce && a.kind < Arguments::scan;
  a.count = std::array{0, 1, 7, 1021, 5003, has_blocks ? 20011 : 70001}[random() % 6];
  a.op = std::array<MPI_Op, 3>{MPI_SUM, MPI_PROD, MPI_BXOR}[random() % 3];
  const bool in_place = random() % 3 == 0 && a.kind != Arguments::scatterv;
  // MPICH 4.0 crashes on a large reduction in place to any other root.
  a.root = in_place ? 0 : static_cast<int>(random() % size);
  const uint64_t salt = random() % 1000;
  // In place, or with one count for each rank, both directions are equal.
  const auto count_between = [&](int from, int to) {
    const int pair = a.kind != Arguments::alltoallv ? from : in_place ? from + to : from + 2 * to;
    // Open MPI 4.1's own Ialltoallv in place is wrong if some counts are zero.
    const int least =
        mixed && in_place && a.kind == Arguments::alltoallv ? std::min(a.count, 1) : 0;
    return std::max(least, a.count * static_cast<int>((salt + pair) % 5) / 4);
  };
  for (int peer = 0; peer < size; ++peer) {
    a.in_counts.push_back(count_between(own, peer));
    a.out_counts.push_back(count_between(peer, own));
    a.in_places.push_back(peer * (a.count + 1));
    a.out_places.push_back((size - 1 - peer) * (a.count + 2));
  }
  const bool has_host_rank = mixed && size > 1;
  const bool on_host = has_host_rank && static_cast<int>(random() % size) == own;
  must_run_on_gpu_ = have_gpu() && !has_host_rank && a.count > 1 && (size > 1 || salt % 5 != 0);

  const bool all_shareable = random() % 2 == 0;
  random.seed(seed * 100 + own);
  const size_t bytes = (a.count + 2) * sizeof(unsigned) * (has_blocks ? size : 1);
  for (const bool reference : {true, false}) {
    for (std::optional<Block>* block : {&in_, &out_}) {
      const auto memories = memory_kinds();
      gpuwire_memory kind = memories[random() % memories.size()];
      if (all_shareable || !on_gpu(kind)) kind = usual_kind();
      block->emplace(reference || on_host ? kPageable : kind, bytes,
                     random() % 4 * sizeof(unsigned));
    }
    a.in = in_->fill(seed + own).data();
    a.out = out_->fill(seed + own + 100).data();
    if (in_place &&
        ((a.kind != Arguments::reduce && a.kind != Arguments::gatherv) || own == a.root))
      a.in = MPI_IN_PLACE;
    if (!reference) break;
    EXPECT_EQ(make_call(a, comm, Form::reference, nullptr), MPI_SUCCESS);
    // In place, MPI leaves what follows a rank's block undefined.
    const bool scatters = in_place && a.kind == Arguments::reduce_scatter;
    wanted_.assign(out_->data(),
                   out_->data() + (scatters ? a.out_counts[own] * sizeof(unsigned) : bytes));
  }
}

int RandomCollective::call(MPI_Request* request) const {
  return make_call(arguments_, comm_, request != nullptr ? Form::started : Form::blocking, request);
}

testing::AssertionResult RandomCollective::is_right() const {
  std::vector<std::byte> got(wanted_.size());
  runtime::copy(got.data(), out_->data(), got.size());
  if (got == wanted_ && out_->holds(0, 0) && in_->holds(seed_ + rank_in(comm_)))
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << "seed " << seed_ << " on " << size_of(comm_) << " ranks";
}

}  // namespace gw::test
