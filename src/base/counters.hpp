// What a rank has done, for reports and for tests of the path taken.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "base/names.hpp"

namespace gw {

struct Traffic {
  uint64_t messages = 0;
  uint64_t bytes = 0;

  void add(size_t size) {
    ++messages;
    bytes += size;
  }
};

/// For what all the workers of a process share.
struct ProcessCounters {
  std::atomic<uint64_t> kernels{0};  ///< Launches.
  std::atomic<uint64_t> resident_orders{0};
  std::atomic<uint64_t> registrations{0};  ///< Ranges registered, exported or mapped.
  std::atomic<uint64_t> allocations{0};    ///< Slabs allocated for the pools.

  // Levels, which also fall.
  std::atomic<uint64_t> pinned_memory{0};
  std::atomic<uint64_t> gpu_memory{0};
  std::atomic<uint64_t> cached_ranges{0};
  std::atomic<uint64_t> peer_mappings{0};
};

/// For calls that queue work on streams, which take no lock, and for the proxy thread.
struct StreamCounters {
  std::atomic<uint64_t> calls{0};
  std::atomic<uint64_t> sent_bytes{0};
  std::atomic<uint64_t> proxy_puts{0};

  void add_call(size_t sent) {
    calls.fetch_add(1, std::memory_order_relaxed);
    sent_bytes.fetch_add(sent, std::memory_order_relaxed);
  }
};

/// For one worker.
struct Counters {
  ProcessCounters& process;
  std::array<Traffic, kPathNames.size()> sent{};
  std::array<Traffic, kPathNames.size()> received{};
  std::array<uint64_t, kTransportNames.size()> wire_bytes{};  ///< Sent, eager messages apart.
  /// Calls that the MPI made on a host copy of a GPU buffer, by their names, which are literals.
  std::map<std::string_view, Traffic> staged_calls{};
  Traffic gpu_collectives{};  ///< Collectives that ran on GPU memory, and their output.
  uint64_t staged_bytes = 0;  ///< Payload that passed through our host buffers.
  uint64_t queue_pairs = 0;   ///< Held now.
  StreamCounters streams{};

  std::vector<std::pair<std::string, uint64_t>> named() const;
  /// Throws, and lists the names, if there is no such counter.
  uint64_t get(std::string_view name) const;
  /// One line for each path that carried a message.
  std::vector<std::string> report() const;
};

}  // namespace gw
