#include "collective/tree.hpp"

#include <algorithm>
#include <numeric>

namespace gw {

Tree::Tree(std::span<const int> nodes, int rank)
    : rank_{rank}, order_(nodes.size()), place_(nodes.size()) {
  std::iota(order_.begin(), order_.end(), 0);
  std::stable_sort(order_.begin(), order_.end(), [&](int a, int b) { return nodes[a] < nodes[b]; });
  for (int place = 0; place < size(); ++place) place_[order_[place]] = place;
  spans_nodes_ = nodes[order_.front()] != nodes[order_.back()];

  for (int low = 0, high = size(); high - low > 1;) {
    const bool one_node = nodes[order_[low]] == nodes[order_[high - 1]];
    std::vector<int> cuts;
    for (int place = low; place < high; ++place) {
      if (one_node || place == low || nodes[order_[place]] != nodes[order_[place - 1]])
        cuts.push_back(place);
    }
    Level& level = levels_.emplace_back();
    const size_t parts = std::min(kRadix, cuts.size());
    for (size_t part = 0; part < parts; ++part)
      level.bounds.push_back(cuts[part * cuts.size() / parts]);
    level.bounds.push_back(high);
    const size_t own = level.part_of(place_[rank]);
    low = level.bounds[own];
    high = level.bounds[own + 1];
  }
}

size_t Tree::Level::part_of(int place) const {
  return std::upper_bound(bounds.begin(), bounds.end(), place) - bounds.begin() - 1;
}

std::vector<Tree::Meeting> Tree::meetings(int root, int favourite) const {
  std::vector<Meeting> found;
  int chair = root;
  for (unsigned depth = 0; depth < levels_.size(); ++depth) {
    const Level& level = levels_[depth];
    const int seat = place_[chair] - level.bounds[level.part_of(place_[chair])];
    Meeting meeting{depth, chair, level.bounds.size() - 1, {}};
    for (size_t part = 0; part < meeting.count; ++part) {
      const int low = level.bounds[part];
      const int high = level.bounds[part + 1];
      const auto holds = [&](int r) {
        return r != kNobody && low <= place_[r] && place_[r] < high;
      };
      meeting.heads[part] = holds(chair)       ? chair
                            : holds(favourite) ? favourite
                                               : order_[low + seat % (high - low)];
    }
    chair = meeting.heads[level.part_of(place_[rank_])];
    if (chair == rank_) found.push_back(meeting);
  }
  return found;
}

}  // namespace gw
