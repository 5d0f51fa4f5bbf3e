// The algorithms, as pure functions from sizes to schedules.
//
// All but alltoall, gather, scatter and scan move data up or down a Tree. A small buffer goes
// whole, which takes the fewest steps. A large one is cut into chunks with a different root each,
// which spreads the load evenly: that is a reduce-scatter and an allgather for a reduction, and a
// scatter and an allgather for a broadcast.
#pragma once

#include "collective/schedule.hpp"

namespace gw::algorithms {

/// A rank's block, among the packed bytes of a buffer.
struct Block {
  size_t offset;
  size_t size;
  std::optional<Area> own_area{};

  Place in(Area area) const { return {own_area.value_or(area), offset}; }
};
using Blocks = std::span<const Block>;

Schedule bcast(const Tree& tree, size_t size, int root);
/// In place, the input is not used.
Schedule allgather(const Tree& tree, Blocks blocks, bool in_place);
Schedule alltoall(const Tree& tree, Blocks in, Blocks out, bool in_place);
/// The blocks are the root's, and `own` is the size of this rank's.
Schedule gather(const Tree& tree, Blocks blocks, size_t own, int root);
Schedule scatter(const Tree& tree, Blocks blocks, size_t own, int root);

// In place, the input must be the same buffer as the output.
Schedule reduce(const Tree& tree, size_t size, int root, bool in_place);
Schedule allreduce(const Tree& tree, size_t size, bool in_place);
Schedule reduce_scatter(const Tree& tree, Blocks blocks, bool in_place);
Schedule scan(const Tree& tree, size_t size, bool inclusive, bool in_place);

}  // namespace gw::algorithms
