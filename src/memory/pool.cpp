#include "memory/pool.hpp"

#include <bit>

namespace gw {
namespace {

constexpr size_t kLeaseAlignment = 256;

}  // namespace

Slab::Slab(PoolUse use, Gpu* gpu, size_t size, Counters& counters) : counters_{counters} {
  if (use == PoolUse::gpu_landing || use == PoolUse::scratch) {
    memory_ = gpu->allocate(size);
    exposure_ = {{memory_.get(), size}, GPUWIRE_MEMORY_DEVICE, gpu, nullptr};
    counters.gpu_memory += size;
  } else {
    segment_.emplace(size);
    exposure_ = {segment_->range(), GPUWIRE_MEMORY_PINNED, gpu, &segment_->name()};
    if (gpu != nullptr) pinning_ = gpu->pin(exposure_.range);
    counters.pinned_memory += size;
  }
  free_.emplace(exposure_.range);
  ++counters.allocations;
}

Region* Slab::region(Transports& transports, TransportId id, bool sending) {
  if (!transports[id].needs_region(kind(), sending)) return nullptr;
  std::unique_ptr<Region>& region = regions_[index_of(id)];
  if (!region) {
    region = transports[id].register_range(exposure_);
    ++counters_.registrations;
  }
  return region.get();
}

size_t Pools::budget(PoolUse use) const {
  if (use == PoolUse::staging || use == PoolUse::scratch) return slab_size(use);
  // A little of each limit is left for staging, and for the flags that every open GPU has.
  if (use == PoolUse::gpu_landing)
    return std::max(settings_.gpu_limit - 2 * MiB - slab_size(PoolUse::scratch), 2 * MiB);
  return std::max(settings_.pinned_limit / 2 - slab_size(PoolUse::staging),
                  round_up(settings_.chunk_size, kLeaseAlignment));
}

size_t Pools::slab_size(PoolUse use) const {
  if (use == PoolUse::staging)
    return std::min(2 * MiB, round_down(settings_.pinned_limit / 16, 4 * KiB));
  if (use == PoolUse::scratch) return std::min(64 * MiB, std::bit_floor(settings_.gpu_limit / 4));
  if (use == PoolUse::gpu_landing) return round_down(std::min(32 * MiB, budget(use)), 2 * MiB);
  const size_t chunk = round_up(settings_.chunk_size, kLeaseAlignment);
  return std::min(4 * chunk, round_down(budget(use), chunk));
}

size_t Pools::largest_lease(PoolUse use) const {
  return use == PoolUse::transit || use == PoolUse::host_landing ? settings_.chunk_size
                                                                 : slab_size(use) / 2;
}

Lease Pools::try_lease(PoolUse use, Gpu* gpu, size_t size) {
  Pool& pool = pools_[{use, gpu}];
  size = round_up(size, kLeaseAlignment);
  for (Slab& slab : pool.slabs) {
    if (const auto range = slab.free_list().take(size)) return {slab, *range};
  }
  if (pool.exhausted || (pool.slabs.size() + 1) * slab_size(use) > budget(use)) return {};
  try {
    Slab& slab = pool.slabs.emplace_back(use, gpu, slab_size(use), counters_);
    return {slab, *slab.free_list().take(size)};
  } catch (const Error& error) {
    if (pool.slabs.empty()) throw;
    pool.exhausted = true;
    log(LogLevel::warn, "fewer chunks are in flight, because a pool cannot grow: ", error.what());
    return {};
  }
}

}  // namespace gw
