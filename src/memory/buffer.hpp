#pragma once

#include <span>

#include "device/gpu.hpp"

namespace gw {

/// A user's buffer, checked.
struct Buffer {
  Range range;
  Allocation allocation;
  Gpu* gpu = nullptr;  ///< Set if and only if the buffer is in GPU memory.

  gpuwire_memory kind() const { return allocation.kind; }
};

/// Throws GPUWIRE_ERR_ARGUMENT if the range cannot be a buffer. Opens its GPU on first use.
Buffer check_buffer(const void* data, size_t size, Gpus& gpus);

/// Copies the part of the buffer that starts at `offset` into a pinned chunk.
Fence copy_out(const Buffer& buffer, size_t offset, Range chunk);
/// Copies a chunk, which is in memory of this `kind`, to `offset` in the buffer.
Fence copy_in(const Buffer& buffer, size_t offset, std::span<const std::byte> chunk,
              gpuwire_memory kind);

}  // namespace gw
