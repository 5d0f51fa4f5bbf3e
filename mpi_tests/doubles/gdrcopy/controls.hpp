// What tests can ask of the gdrcopy double beyond gdrcopy's own interface.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <cstddef>

namespace soft_gdrcopy {

struct Controls {
  std::atomic<bool> refuse_open{false};     ///< As on a node without the kernel module.
  std::atomic<bool> refuse_pinning{false};  ///< As with a full BAR1.
  std::atomic<bool> lose_writes{false};     ///< Without an error.
  std::atomic<bool> lose_reads{false};      ///< Likewise.

  std::atomic<size_t> reads{0};
  std::atomic<size_t> writes{0};
  std::atomic<size_t> bytes_written{0};
  std::atomic<int> live_mappings{0};

  void reset() {
    refuse_open = refuse_pinning = lose_writes = lose_reads = false;
    reads = writes = bytes_written = 0;
  }
};

/// Null unless the libgdrapi of this process is the double.
inline Controls* controls() {
  void* library = dlopen("libgdrapi.so.2", RTLD_NOW);
  if (library == nullptr) return nullptr;
  return static_cast<Controls*>(dlsym(library, "soft_gdrcopy_controls"));
}

}  // namespace soft_gdrcopy
