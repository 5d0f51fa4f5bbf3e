#pragma once

#include <map>

#include "memory/buffer.hpp"
#include "transport/transports.hpp"

namespace gw {

/// The regions made of users' buffers. They are found by allocation id, not by address, so memory
/// that was freed can never be mistaken for what replaced it.
class RegistrationCache {
  struct Entry;
  struct Release {
    void operator()(Entry* entry) const;
  };

 public:
  /// Keeps a region from being evicted.
  class Hold {
   public:
    Hold() = default;
    explicit Hold(Entry& entry);
    Region* region() const;

   private:
    std::unique_ptr<Entry, Release> entry_;
  };

  RegistrationCache(const Settings& settings, Transports& transports, Counters& counters)
      : settings_{settings}, transports_{transports}, counters_{counters} {}

  /// The hold has no region if the cache has no room, or if the buffer is pageable and has not
  /// been declared. Throws if the transport refuses the buffer even after an eviction.
  Hold acquire(TransportId transport, const Buffer& buffer);

  /// The user promises not to free the buffer, so its regions are outside the bounds.
  void declare(const Buffer& buffer);
  void retract(const void* data);

  /// Drops the regions of freed memory, which lets the peers close their mappings.
  void sweep();
  /// Drops every region that is not in use. False if there was none.
  bool evict_idle();

 private:
  struct Entry {
    TransportId transport;
    Range range;
    Allocation allocation;
    bool declared;
    std::unique_ptr<Region> region;
    unsigned users = 0;
    Clock::time_point last_use{};
  };
  struct Declaration {
    Allocation allocation;  ///< For pageable memory, the buffer itself under an id of our own.
    Range range;
  };
  /// Kept for a while, so that a buffer that cannot fit does not empty the cache on every use.
  struct Failure {
    Error error;
    Clock::time_point time;
  };
  using Entries = std::multimap<uint64_t, Entry>;

  const Declaration* declaration_of(const Buffer& buffer) const;
  bool make_room(size_t size);
  Hold insert(TransportId transport, Range range, const Allocation& allocation, Gpu* gpu,
              bool declared);
  Entries::iterator erase(Entries::iterator entry);
  template <class Predicate>
  bool erase_idle_if(const Predicate& predicate);

  const Settings& settings_;
  Transports& transports_;
  Counters& counters_;
  Entries entries_;
  std::map<uint64_t, Failure> failures_;
  std::map<uintptr_t, Declaration> declarations_;
  uint64_t next_pageable_id_ = UINT64_MAX;
  size_t cached_bytes_ = 0;
};

}  // namespace gw
