// Exchanges in which each block has its own random datatype, with the host MPI's packing as
// reference.
#include <deque>

#include "plugin/plugin_support.hpp"

namespace gw::test {
namespace {

/// The blocks of one direction. The seed of an edge gives its type and its contents at both ends.
struct Side {
  void add(gpuwire_memory kind, uint64_t edge, bool sends) {
    std::mt19937_64 random{edge};
    // NOLINTNEXTLINE(modernize-make-unique): it is not movable.
    MPI_Datatype type =
        *owners.emplace_back(new Type{random_type(random, static_cast<int>(edge % 3))});
    const int count = std::array{0, 1, 3, 40, edge % 3 == 0 ? 30000 : 2}[random() % 5];
    const void* origin =
        blocks.emplace_back(kind, type, std::max(count, 1), sends ? edge : 99).origin();
    wanted.push_back(count > 0 ? TypedBlock{kPageable, type, count, edge}.packed()
                               : blocks.back().packed());
    counts.insert(counts.end() - 1, count);
    places.insert(places.end() - 1, static_cast<MPI_Aint>(address_of(origin)));
    types.insert(types.end() - 1, type);
  }

  std::vector<std::unique_ptr<Type>> owners;
  std::deque<TypedBlock> blocks;
  std::vector<std::vector<char>> wanted;
  // Each has a spare entry, so that none is a null pointer.
  std::vector<int> counts{0};
  std::vector<MPI_Aint> places{0};
  std::vector<MPI_Datatype> types{MPI_BYTE};
};

gpuwire_memory kind_for(uint64_t seed) {
  return seed % 4 == 3 && rank() % 3 == 1 ? kPageable : usual_kind();
}

void exchange_with_neighbors(uint64_t seed, Side& out, Side& in, MPI_Comm comm) {
  const auto call = [&](auto function, auto... rest) {
    EXPECT_EQ(
        function(MPI_BOTTOM, out.counts.data(), out.places.data(), out.types.data(), MPI_BOTTOM,
                 in.counts.data(), in.places.data(), in.types.data(), comm, rest...),
        MPI_SUCCESS);
  };
  const uint64_t staged = counter("staged_calls");
  MPI_Request request = MPI_REQUEST_NULL;
  if (seed % 3 == 0) call(MPI_Neighbor_alltoallw);
  if (seed % 3 == 1) call(MPI_Ineighbor_alltoallw, &request);
  if (seed % 3 == 2) call(PERSISTENT(Neighbor_alltoallw), MPI_INFO_NULL, &request);
  for (int round = 0; round < 2; ++round) {
    if (seed % 3 == 2) MPI_Start(&request);
    EXPECT_EQ(MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_SUCCESS);
  }
  if (seed % 3 == 2) MPI_Request_free(&request);
  EXPECT_TRUE(seed % 4 == 3 || counter("staged_calls") == staged);
}

TEST(GpuCollective, RandomGraphsWithRepeatedNeighbours) {
  for (uint64_t seed = 0; seed < 12; ++seed) {
    std::mt19937_64 random{seed};
    std::vector<int> sources;
    std::vector<int> destinations;
    Side out;
    Side in;
    for (uint64_t edge = 100 * seed; edge < 100 * seed + uint64_t{3} * ranks(); ++edge) {
      const auto from = static_cast<int>(random() % ranks());
      const auto to = static_cast<int>(random() % ranks());
      if (from == rank()) {
        destinations.push_back(to);
        out.add(kind_for(seed), edge, true);
      }
      if (to == rank()) {
        sources.push_back(from);
        in.add(kind_for(seed), edge, false);
      }
    }
    sources.reserve(1);
    destinations.reserve(1);
    const Comm graph{[&](MPI_Comm* c) {
      const std::vector<int> weights(sources.size() + destinations.size() + 1, 1);
      MPI_Dist_graph_create_adjacent(MPI_COMM_WORLD, static_cast<int>(sources.size()),
                                     sources.data(), weights.data(),
                                     static_cast<int>(destinations.size()), destinations.data(),
                                     weights.data(), MPI_INFO_NULL, 0, c);
    }};
    exchange_with_neighbors(seed, out, in, graph);
    for (size_t i = 0; i < in.blocks.size(); ++i)
      EXPECT_TRUE(in.blocks[i].holds(in.wanted[i])) << seed;
  }
}

TEST(GpuCollective, RandomGridsWithEdgesAndWithOneNeighbourOnBothSides) {
  SKIP_WITHOUT_GPU();  // Some MPIs swap those two sides.
  for (uint64_t seed = 0; seed < 12; ++seed) {
    std::array shape{0, 0, 0};
    const std::array periodic{1, static_cast<int>(seed / 6), static_cast<int>(seed % 2)};
    MPI_Dims_create(ranks(), 3, shape.data());
    const Comm grid{[&](MPI_Comm* c) {
      MPI_Cart_create(MPI_COMM_WORLD, 3, shape.data(), periodic.data(), 0, c);
    }};
    std::array<int, 6> neighbors{};
    Side out;
    Side in;
    for (int side = 0; side < 6; ++side) {
      if (side % 2 == 0) MPI_Cart_shift(grid, side / 2, 1, &neighbors[side], &neighbors[side + 1]);
      const auto edge = [&](int from, int towards) {
        return 1000 * seed + uint64_t{7} * std::abs(from) + towards;
      };
      out.add(kind_for(seed), edge(rank(), side), true);
      in.add(kind_for(seed), edge(neighbors[side], side ^ 1), false);
      if (neighbors[side] == MPI_PROC_NULL) in.wanted.back() = in.blocks.back().packed();
    }
    exchange_with_neighbors(seed, out, in, grid);
    for (size_t i = 0; i < in.blocks.size(); ++i)
      EXPECT_TRUE(in.blocks[i].holds(in.wanted[i])) << seed;
  }
}

TEST(GpuCollective, RandomTypesInAnAlltoallw) {
  for (uint64_t seed = 0; seed < 8; ++seed) {
    Side out;
    Side in;
    for (int peer = 0; peer < ranks(); ++peer) {
      out.add(kind_for(seed), 1000 * seed + uint64_t{10} * rank() + peer, true);
      in.add(kind_for(seed), 1000 * seed + uint64_t{10} * peer + rank(), false);
    }
    // Its displacements are too narrow for addresses, so the types carry them.
    for (Side* side : {&out, &in}) {
      for (int i = 0; i < ranks(); ++i) {
        MPI_Datatype placed = MPI_DATATYPE_NULL;
        MPI_Type_create_struct(1, &side->counts[i], &side->places[i], &side->types[i], &placed);
        side->types[i] = *side->owners.emplace_back(std::make_unique<Type>(placed));
        side->counts[i] = std::min(side->counts[i], 1);
      }
    }
    const std::vector<int> zeros(ranks());
    const uint64_t staged = counter("staged_calls");
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Ialltoallw(MPI_BOTTOM, out.counts.data(), zeros.data(), out.types.data(), MPI_BOTTOM,
                   in.counts.data(), zeros.data(), in.types.data(), MPI_COMM_WORLD, &request);
    EXPECT_EQ(MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_SUCCESS);
    for (size_t i = 0; i < in.blocks.size(); ++i)
      EXPECT_TRUE(in.blocks[i].holds(in.wanted[i])) << seed;
    EXPECT_TRUE(seed % 4 == 3 || counter("staged_calls") == staged) << seed;
  }
}

}  // namespace
}  // namespace gw::test
