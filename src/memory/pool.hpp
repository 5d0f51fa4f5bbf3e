// Our own buffers, through which a message passes when it cannot move directly.
#pragma once

#include <list>
#include <map>

#include "memory/free_list.hpp"
#include "transport/transports.hpp"

namespace gw {

/// Sending and receiving draw on separate pools, so neither can starve the other into deadlock.
enum class PoolUse : uint8_t {
  transit,       ///< Pinned. Held only while a local copy or a granted send runs.
  host_landing,  ///< Pinned and shared. Granted to a sender.
  gpu_landing,   ///< On the GPU. Granted to a sender.
  scratch,       ///< On the GPU. For reductions: one slab.
  staging,       ///< Pinned. For the copies of staging.hpp: one slab.
};

/// One allocation of a pool.
class Slab {
 public:
  Slab(PoolUse use, Gpu* gpu, size_t size, Counters& counters);

  gpuwire_memory kind() const { return exposure_.kind; }
  Range range() const { return exposure_.range; }
  /// Null if the transport needs none. Registers the slab on first use.
  Region* region(Transports& transports, TransportId id, bool sending);
  FreeList& free_list() { return *free_; }

 private:
  Counters& counters_;
  std::optional<SharedSegment> segment_;
  Owned memory_;
  Owned pinning_;
  Exposure exposure_;
  std::array<std::unique_ptr<Region>, kTransportNames.size()> regions_;
  std::optional<FreeList> free_;
};

/// A part of a slab, which goes back when the lease ends.
class Lease {
 public:
  Lease() = default;
  Lease(Slab& slab, Range range) : slab_{&slab, GiveBack{range}} {}

  explicit operator bool() const { return slab_ != nullptr; }
  Slab& slab() const { return *slab_; }
  std::byte* data() const { return slab_.get_deleter().range.data; }

 private:
  struct GiveBack {
    Range range;
    void operator()(Slab* slab) const { slab->free_list().give_back(range); }
  };
  std::unique_ptr<Slab, GiveBack> slab_{nullptr, GiveBack{Range{}}};
};

/// Each GPU has its own pools, which grow slab by slab up to the limits in the settings.
class Pools {
 public:
  Pools(const Settings& settings, Counters& counters) : settings_{settings}, counters_{counters} {}

  /// The most that one lease may ask for.
  size_t largest_lease(PoolUse use) const;
  /// Empty if the pool is busy: try again later. Throws if it cannot get any memory at all.
  /// `gpu` is null for the pools that serve host buffers.
  Lease try_lease(PoolUse use, Gpu* gpu, size_t size);

 private:
  struct Pool {
    std::list<Slab> slabs;
    bool exhausted = false;
  };

  size_t budget(PoolUse use) const;
  size_t slab_size(PoolUse use) const;

  const Settings& settings_;
  Counters& counters_;
  std::map<std::pair<PoolUse, Gpu*>, Pool> pools_;
};

}  // namespace gw
