#include "collective/algorithms.hpp"

namespace gw::algorithms {
namespace {

// The phases of a schedule. On the way up, each level takes one step to gather and one to combine.
constexpr unsigned kUp = 0;
constexpr unsigned kHandOver = kUp + 2 * Tree::kMostLevels;
constexpr unsigned kDown = kHandOver + 1;

/// How many ranks the root of a gather or a scatter serves at a time.
constexpr int kRootWindow = 64;

unsigned step_up(const Tree::Level& level) { return kHandOver - 2 - 2 * level.depth; }

/// Chunks cost a further step, which within a node takes as long as several megabytes do.
bool is_small(const Tree& tree, size_t size) {
  if (tree.size() == 1) return true;
  return size <= (tree.spans_nodes() ? 64 * KiB : 8 * MiB / tree.size() / (tree.size() - 1));
}

/// Calls visit(root, block) for each chunk of a buffer.
template <class Visit>
void for_each_chunk(const Tree& tree, size_t size, const Visit& visit) {
  const size_t chunks = std::min<size_t>(tree.size(), Tree::kRadix * Tree::kRadix);
  const size_t length = round_up(divide_up(size, chunks), Schedule::kSlotAlignment);
  for (size_t chunk = 0; chunk * length < size; ++chunk)
    visit(tree.order()[chunk], Block{chunk * length, std::min(length, size - chunk * length)});
}

/// One block on its way through the tree.
class Chunk {
 public:
  /// `holder` is a rank besides the root that has the block already.
  Chunk(Schedule& schedule, const Tree& tree, Block block, int root, int holder = Tree::kNobody)
      : schedule_{schedule},
        rank_{tree.rank()},
        holder_{holder},
        block_{block},
        levels_{tree.levels(root, holder)} {}

  /// Reduces towards the root, with this rank's sums in `result`, or else in a slot. With `to_all`
  /// every leader at the top gets the total. Returns where this rank's last sum is.
  Place reduce_up(std::optional<Place> result, bool to_all = false) {
    Place own{Area::input, block_.offset};
    for (size_t i = levels_.size(); i-- > 0;) {
      const Tree::Level& level = levels_[i];
      const bool all_are_parents = to_all && level.depth == 0;
      for (const int leader : level.members()) {
        if (leader != rank_ && (all_are_parents || leader == level.parent))
          schedule_.send(step_up(level), leader, own, block_.size);
      }
      if (!all_are_parents && level.parent != rank_) break;
      if (!result) result = schedule_.new_slot();
      combine(level, own, *result);
      own = *result;
    }
    return own;
  }

  /// Spreads the block into every output, from the level `top` down. The root reads `source`.
  void spread_down(Place source, unsigned top = 0) {
    for (const Tree::Level& level : levels_) {
      if (level.depth < top) continue;
      const unsigned step = kDown + level.depth;
      if (level.parent != rank_) {
        source = {Area::output, block_.offset};
        if (rank_ != holder_) schedule_.receive(step, level.parent, source, block_.size);
        continue;
      }
      for (const int leader : level.members()) {
        if (leader != rank_ && leader != holder_) schedule_.send(step, leader, source, block_.size);
      }
    }
  }

 private:
  void combine(const Tree::Level& level, Place own, Place result) {
    std::array<Place, Tree::kRadix> terms{};
    for (size_t i = 0; i < level.count; ++i) {
      const int leader = level.leaders[i];
      terms[i] = leader == rank_ ? own : schedule_.new_slot();
      if (leader != rank_) schedule_.receive(step_up(level), leader, terms[i], block_.size);
    }
    schedule_.reduce(step_up(level) + 1, result, {terms.data(), level.count}, block_.size);
  }

  Schedule& schedule_;
  int rank_;
  int holder_;
  Block block_;
  std::vector<Tree::Level> levels_;
};

/// The reduction of a team of one.
Schedule identity(size_t size, bool in_place) {
  Schedule schedule;
  if (!in_place) schedule.copy(kUp, 0, {Area::output, 0}, {Area::input, 0}, size);
  return schedule;
}

}  // namespace

Schedule bcast(const Tree& tree, size_t size, int root) {
  Schedule schedule;
  // Chunks save the root from sending all of the buffer to each of several ranks.
  if (tree.size() <= 2 || size <= (tree.spans_nodes() ? 256 * KiB : 8 * MiB)) {
    Chunk{schedule, tree, {0, size}, root}.spread_down({Area::output, 0});
    return schedule;
  }
  for_each_chunk(tree, size, [&](int owner, Block block) {
    const Place place{Area::output, block.offset};
    if (owner != root && tree.rank() == root) schedule.send(kHandOver, owner, place, block.size);
    if (owner != root && tree.rank() == owner) schedule.receive(kHandOver, root, place, block.size);
    Chunk{schedule, tree, block, owner, root}.spread_down(place);
  });
  return schedule;
}

Schedule allgather(const Tree& tree, Blocks blocks, bool in_place) {
  Schedule schedule;
  const Block own = blocks[tree.rank()];
  const Place home{Area::output, own.offset};
  const Place source = in_place ? home : Place{Area::input, 0};
  if (!in_place) schedule.copy(kDown, tree.rank(), home, source, own.size);
  for (int root = 0; root < tree.size(); ++root)
    Chunk{schedule, tree, blocks[root], root}.spread_down(source);
  return schedule;
}

/// Pairwise exchange, with several partners at a time.
Schedule alltoall(const Tree& tree, Blocks in, Blocks out, bool in_place) {
  constexpr int kWindow = 16;
  Schedule schedule;
  std::array<std::optional<Place>, kWindow> slots;
  for (int round = 0; round < tree.size(); ++round) {
    const int peer = (round - tree.rank() + tree.size()) % tree.size();
    const unsigned step = 2 * (round / kWindow);
    const Place to = out[peer].in(Area::output);
    if (!in_place) {
      schedule.receive(step, peer, to, out[peer].size);
      schedule.send(step, peer, in[peer].in(Area::input), in[peer].size);
    } else if (peer != tree.rank()) {
      std::optional<Place>& slot = slots[round % kWindow];
      if (!slot) slot = schedule.new_slot();
      schedule.receive(step, peer, *slot, out[peer].size);
      schedule.send(step, peer, to, out[peer].size);
      schedule.copy(step + 1, tree.rank(), to, *slot, out[peer].size);
    }
  }
  return schedule;
}

// Each block takes one transfer. A tree would copy it again, and only saves messages.

Schedule gather(const Tree& tree, Blocks blocks, size_t own, int root) {
  Schedule schedule;
  for (int peer = 0; peer < std::ssize(blocks); ++peer) {
    if (peer != root || own > 0)
      schedule.receive(peer / kRootWindow, peer, blocks[peer].in(Area::output), blocks[peer].size);
  }
  schedule.send(tree.rank() / kRootWindow, root, {Area::input, 0}, own);
  return schedule;
}

Schedule scatter(const Tree& tree, Blocks blocks, size_t own, int root) {
  Schedule schedule;
  for (int peer = 0; peer < std::ssize(blocks); ++peer) {
    if (peer != root || own > 0)
      schedule.send(peer / kRootWindow, peer, blocks[peer].in(Area::input), blocks[peer].size);
  }
  schedule.receive(tree.rank() / kRootWindow, root, {Area::output, 0}, own);
  return schedule;
}

Schedule reduce(const Tree& tree, size_t size, int root, bool in_place) {
  if (tree.size() == 1) return identity(size, in_place);
  Schedule schedule;
  const bool is_root = tree.rank() == root;
  const auto add_chunk = [&](int owner, Block block) {
    const Place place{Area::output, block.offset};
    const Place sum = Chunk{schedule, tree, block, owner}.reduce_up(is_root ? std::optional{place}
                                                                            : std::nullopt);
    if (owner != root && is_root) schedule.receive(kHandOver, owner, place, block.size);
    if (owner != root && tree.rank() == owner) schedule.send(kHandOver, root, sum, block.size);
  };
  if (tree.size() == 2 || is_small(tree, size)) {
    add_chunk(root, {0, size});
  } else {
    for_each_chunk(tree, size, add_chunk);
  }
  return schedule;
}

Schedule allreduce(const Tree& tree, size_t size, bool in_place) {
  if (tree.size() == 1) return identity(size, in_place);
  Schedule schedule;
  const bool small = is_small(tree, size);
  const auto add_chunk = [&](int owner, Block block) {
    Chunk chunk{schedule, tree, block, owner};
    chunk.spread_down(chunk.reduce_up(Place{Area::output, block.offset}, small), small ? 1 : 0);
  };
  if (small) {
    add_chunk(tree.order().front(), {0, size});
  } else {
    for_each_chunk(tree, size, add_chunk);
  }
  return schedule;
}

Schedule reduce_scatter(const Tree& tree, Blocks blocks, bool in_place) {
  if (tree.size() == 1) return identity(blocks[0].size, in_place);
  Schedule schedule;
  const Place result{Area::output, 0};
  for (int root = 0; root < tree.size(); ++root) {
    const Block block = blocks[root];
    if (block.size == 0) continue;
    const bool is_own = root == tree.rank();
    // In place, the result may lie over input that has yet to be read.
    const bool detours = in_place && block.offset != 0;
    const Place sum = Chunk{schedule, tree, block, root}.reduce_up(
        is_own && !detours ? std::optional{result} : std::nullopt);
    if (is_own && detours) schedule.copy(kHandOver, root, result, sum, block.size);
  }
  return schedule;
}

/// A dissemination. After each round, a rank's running sum covers `radix` times as many ranks.
Schedule scan(const Tree& tree, size_t size, bool inclusive, bool in_place) {
  const int64_t radix = tree.spans_nodes() ? 2 : Tree::kRadix;
  const int own = tree.rank();
  const Place result{Area::output, 0};
  Schedule schedule;
  Place sum{Area::input, 0};
  if (inclusive && own == 0 && !in_place) schedule.reduce(0, result, {&sum, 1}, size);
  std::vector<Place> slots;
  unsigned step = 0;
  for (int64_t stride = 1; stride < tree.size(); stride *= radix, step += 3) {
    std::vector<Place> terms;
    for (int64_t distance = (radix - 1) * stride; distance > 0; distance -= stride) {
      if (own + distance < tree.size())
        schedule.send(step, static_cast<int>(own + distance), sum, size);
      if (distance > own) continue;
      if (terms.size() == slots.size()) slots.push_back(schedule.new_slot());
      terms.push_back(slots[terms.size()]);
      schedule.receive(step, static_cast<int>(own - distance), terms.back(), size);
    }
    if (terms.empty()) continue;
    terms.push_back(sum);
    if (inclusive || own + stride * radix < tree.size()) {
      if (sum.area == Area::input) sum = inclusive ? result : schedule.new_slot();
      schedule.reduce(step + 1, sum, terms, size);
    }
    if (inclusive) continue;
    terms.back() = result;
    schedule.reduce(step + 2, result, {terms.data(), terms.size() - (stride == 1 ? 1 : 0)}, size);
  }
  return schedule;
}

}  // namespace gw::algorithms
