#include "transport/transport.hpp"

#include <algorithm>

namespace gw {

Range Transport::region_for(Range buffer, Range allocation) const {
  // A network card's window on a GPU can be small, so only part of a large allocation goes in it.
  if (allocation.size <= 64 * MiB) return allocation;
  const Range wide = buffer.widened_to(2 * MiB);
  const uintptr_t first = std::max(wide.begin(), allocation.begin());
  return {pointer_to(first), std::min(wide.end(), allocation.end()) - first};
}

std::unique_ptr<Region> Transport::register_range(const Exposure&) {
  return std::make_unique<Region>();
}

std::string Transport::gpudirect_obstacle(Gpu*) {
  return "this transport carries host memory only";
}

}  // namespace gw
