#pragma once

#include <span>

#include "device/gpu.hpp"
#include "device/layout.hpp"

namespace gw {

class RegisteredMemory;

/// A user's buffer, checked.
struct Buffer {
  Range range;  ///< With a layout: its origin, and the number of packed bytes.
  Allocation allocation;
  Gpu* gpu = nullptr;                      ///< Set if and only if the buffer is in GPU memory.
  std::shared_ptr<const Layout> layout{};  ///< Null if the bytes lie in a row.
  size_t skipped = 0;  ///< Packed bytes of the layout before the first one here.

  RegisteredMemory* registered = nullptr;  ///< Set if the memory is our own, outside the cache.

  Buffer part(size_t offset, size_t size) const {
    return {range.part(layout ? 0 : offset, size), allocation, gpu, layout,
            layout ? skipped + offset : 0,         registered};
  }
  gpuwire_memory kind() const { return allocation.kind; }
  /// For each later use of a buffer that was checked once, as that of a persistent request is.
  void await_blocking_copies() const {
    if (gpu != nullptr && !allocation.sync_memops) gpu->await_blocking_copies();
  }
  /// One end of a copy that starts `offset` bytes into the message.
  std::pair<std::byte*, Strided> at(size_t offset, bool is_source) const {
    if (layout) return {range.data, {layout.get(), skipped + offset, is_source}};
    return {range.part(offset, 0).data, {}};
  }
};

/// Throws GPUWIRE_ERR_ARGUMENT if the range cannot be a buffer. Opens its GPU on first use.
Buffer check_buffer(const void* data, size_t size, Gpus& gpus);
/// The part of that check which needs no lock, for a range that is not empty.
Allocation checked_allocation_of(Range range);

/// Copies the part of the buffer that starts at `offset` into a chunk, which is in memory of this
/// `kind`.
Event copy_out(const Buffer& buffer, size_t offset, Range chunk,
               gpuwire_memory kind = GPUWIRE_MEMORY_PINNED);
/// Copies a chunk, which is in memory of this `kind`, to `offset` in the buffer.
Event copy_in(const Buffer& buffer, size_t offset, std::span<const std::byte> chunk,
              gpuwire_memory kind);

}  // namespace gw
