#include "collective/scratch.hpp"

#include <bit>

namespace gw {

Scratch::Scratch(Engine& engine, Gpu& gpu, size_t wanted) {
  const Services& services = engine.services();
  Pools& pools = services.pools;
  const uint64_t slabs = services.counters.allocations;
  size_t size = std::min(std::bit_ceil(wanted), pools.largest_lease(PoolUse::scratch));
  while (!pools.try_lease(PoolUse::scratch, &gpu, 2 * size)) {
    size /= 2;
    if (size < KiB) return;
  }
  lease = pools.try_lease(PoolUse::scratch, &gpu, size);
  buffer = check_buffer(lease.data(), size, engine.gpus());
  if (services.counters.allocations == slabs) return;
  // The peers may keep the new slab mapped, whatever the bounds of the cache.
  const Range slab = lease.slab().range();
  engine.cache().declare(check_buffer(slab.data, slab.size, engine.gpus()));
}

}  // namespace gw
