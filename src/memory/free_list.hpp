#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "base/units.hpp"

namespace gw {

/// The unused stretches of a slab, in address order.
class FreeList {
 public:
  explicit FreeList(Range whole) : free_{whole} {}

  /// From the lowest stretch that is long enough.
  std::optional<Range> take(size_t size) {
    const auto fit =
        std::find_if(free_.begin(), free_.end(), [&](Range r) { return r.size >= size; });
    if (fit == free_.end()) return std::nullopt;
    const Range taken = fit->part(0, size);
    *fit = fit->part(size, fit->size - size);
    if (fit->size == 0) free_.erase(fit);
    return taken;
  }

  void give_back(Range range) {
    auto next = std::find_if(free_.begin(), free_.end(),
                             [&](Range r) { return r.begin() > range.begin(); });
    if (next != free_.end() && next->begin() == range.end()) {
      range.size += next->size;
      next = free_.erase(next);
    }
    if (next != free_.begin() && std::prev(next)->end() == range.begin()) {
      std::prev(next)->size += range.size;
    } else {
      free_.insert(next, range);
    }
  }

 private:
  std::vector<Range> free_;
};

}  // namespace gw
