#include "memory/registration_cache.hpp"

#include <algorithm>

namespace gw {
namespace {

/// A working set larger than the cache would otherwise evict and register on every transfer,
/// which is far slower than passing the excess through our own buffers.
constexpr auto kMinimumStay = std::chrono::seconds{1};

}  // namespace

void RegistrationCache::Release::operator()(Entry* entry) const { --entry->users; }

RegistrationCache::Hold::Hold(Entry& entry) : entry_{&entry} {
  ++entry.users;
  entry.last_use = Clock::now();
}

Region* RegistrationCache::Hold::region() const { return entry_ ? entry_->region.get() : nullptr; }

RegistrationCache::Hold RegistrationCache::acquire(TransportId transport, const Buffer& buffer) {
  const Declaration* declaration = declaration_of(buffer);
  if (declaration == nullptr && buffer.kind() == GPUWIRE_MEMORY_PAGEABLE) return {};
  const Allocation& allocation =
      declaration != nullptr ? declaration->allocation : buffer.allocation;
  for (auto [it, last] = entries_.equal_range(allocation.id); it != last; ++it) {
    Entry& entry = it->second;
    if (entry.transport == transport && entry.range.covers(buffer.range)) return Hold{entry};
  }
  if (const auto failed = failures_.find(allocation.id); failed != failures_.end())
    throw Error{failed->second.error};
  const Range range = transports_[transport].region_for(
      declaration != nullptr ? declaration->range : buffer.range, allocation.range);
  if (declaration == nullptr && !make_room(range.size)) return {};
  // A peer cannot map new memory while it has the memory that was at this address mapped.
  sweep();
  Hold hold;
  const auto attempt = [&] {
    hold = insert(transport, range, allocation, buffer.gpu, declaration != nullptr);
  };
  std::optional<Error> error = error_of(attempt);
  if (error && evict_idle()) error = error_of(attempt);
  if (!error) return hold;
  failures_.emplace(allocation.id, Failure{*error, Clock::now()});
  throw Error{*error};
}

RegistrationCache::Hold RegistrationCache::insert(TransportId transport, Range range,
                                                  const Allocation& allocation, Gpu* gpu,
                                                  bool declared) {
  auto region = transports_[transport].register_range({range, allocation.kind, gpu, nullptr});
  ++counters_.registrations;
  if (!declared) {
    ++counters_.cached_ranges;
    cached_bytes_ += range.size;
  }
  Entry entry{transport, range, allocation, declared, std::move(region)};
  return Hold{entries_.emplace(allocation.id, std::move(entry))->second};
}

RegistrationCache::Entries::iterator RegistrationCache::erase(Entries::iterator entry) {
  if (!entry->second.declared) {
    --counters_.cached_ranges;
    cached_bytes_ -= entry->second.range.size;
  }
  return entries_.erase(entry);
}

template <class Predicate>
bool RegistrationCache::erase_idle_if(const Predicate& predicate) {
  const size_t before = entries_.size();
  for (auto it = entries_.begin(); it != entries_.end();) {
    it = it->second.users == 0 && predicate(it->second) ? erase(it) : std::next(it);
  }
  return entries_.size() < before;
}

bool RegistrationCache::make_room(size_t size) {
  if (size > settings_.cache_size) return false;
  const auto full = [&] {
    return counters_.cached_ranges >= settings_.cache_entries ||
           cached_bytes_ + size > settings_.cache_size;
  };
  if (!full()) return true;
  const Clock::time_point stale = Clock::now() - kMinimumStay;
  erase_idle_if([&](const Entry& e) { return !e.declared && e.last_use < stale && full(); });
  return !full();
}

void RegistrationCache::sweep() {
  std::erase_if(failures_,
                [](const auto& f) { return Clock::now() - f.second.time > 10 * kMinimumStay; });
  erase_idle_if([](const Entry& entry) {
    return entry.allocation.kind != GPUWIRE_MEMORY_PAGEABLE && !still_allocated(entry.allocation);
  });
}

bool RegistrationCache::evict_idle() {
  return erase_idle_if([](const Entry&) { return true; });
}

const RegistrationCache::Declaration* RegistrationCache::declaration_of(
    const Buffer& buffer) const {
  const auto after = declarations_.upper_bound(buffer.range.begin());
  if (after == declarations_.begin()) return nullptr;
  const Declaration& found = std::prev(after)->second;
  if (!found.range.covers(buffer.range) || found.allocation.kind != buffer.kind()) return nullptr;
  // Memory that was freed while still registered loses its registration, not its next message.
  const bool current = buffer.kind() == GPUWIRE_MEMORY_PAGEABLE ||
                       found.allocation.id == buffer.allocation.id ||
                       still_allocated(found.allocation);
  return current ? &found : nullptr;
}

void RegistrationCache::declare(const Buffer& buffer) {
  if (buffer.range.size == 0) throw Error{GPUWIRE_ERR_ARGUMENT, "cannot register 0 bytes."};
  Declaration declaration{buffer.allocation, buffer.range};
  if (buffer.kind() == GPUWIRE_MEMORY_PAGEABLE) {
    declaration.allocation.range = buffer.range;
    declaration.allocation.id = next_pageable_id_--;
  }
  // cudaDeviceReset frees memory that nobody can deregister, such as our scratch.
  std::erase_if(declarations_, [&](const auto& entry) {
    const auto& [allocation, range] = entry.second;
    return range.begin() < buffer.range.end() && buffer.range.begin() < range.end() &&
           on_gpu(allocation.kind) && !still_allocated(allocation);
  });
  const auto after = declarations_.lower_bound(buffer.range.end());
  if (after != declarations_.begin() &&
      std::prev(after)->second.range.end() > buffer.range.begin()) {
    throw Error{GPUWIRE_ERR_ARGUMENT,
                "the buffer at ",
                buffer.range.data,
                " overlaps the registered one at ",
                std::prev(after)->second.range.data,
                ". Deregister that first."};
  }
  declarations_.emplace(buffer.range.begin(), declaration);
  for (auto [it, last] = entries_.equal_range(declaration.allocation.id); it != last; ++it) {
    Entry& entry = it->second;
    if (entry.declared || !entry.range.covers(buffer.range)) continue;
    entry.declared = true;
    --counters_.cached_ranges;
    cached_bytes_ -= entry.range.size;
  }
}

void RegistrationCache::retract(const void* data) {
  const auto found = declarations_.find(address_of(data));
  if (found == declarations_.end()) {
    throw Error{GPUWIRE_ERR_ARGUMENT, data,
                " is not registered. Pass the pointer that was registered."};
  }
  const uint64_t id = found->second.allocation.id;
  const bool shared = std::any_of(declarations_.begin(), declarations_.end(), [&](const auto& d) {
    return d.first != found->first && d.second.allocation.id == id;
  });
  if (!shared) {
    const auto [first, last] = entries_.equal_range(id);
    if (std::any_of(first, last, [](const auto& entry) { return entry.second.users > 0; })) {
      throw Error{GPUWIRE_ERR_ARGUMENT, "a transfer still uses the allocation at ", data,
                  ". Wait for it first."};
    }
    for (auto it = first; it != last;) it = erase(it);
  }
  declarations_.erase(found);
}

}  // namespace gw
