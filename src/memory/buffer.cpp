#include "memory/buffer.hpp"

namespace gw {
namespace {

Event start(Gpu* gpu, const Copy& copy) {
  if (gpu != nullptr) return gpu->copy(copy);
  copy_on_host(copy);
  return {};
}

}  // namespace

Allocation checked_allocation_of(Range range) {
  if (range.data == nullptr) {
    throw Error{GPUWIRE_ERR_ARGUMENT, "the buffer is a null pointer, but its size is ", range.size,
                " bytes. Check that its allocation succeeded."};
  }
  if (range.size > PTRDIFF_MAX || range.end() < range.begin()) {
    throw Error{GPUWIRE_ERR_ARGUMENT, "the size ", range.size, " is too large. Was it negative?"};
  }
  return allocation_of(range);
}

Buffer check_buffer(const void* data, size_t size, Gpus& gpus) {
  Buffer buffer{{pointer_to(address_of(data)), size}, {}, nullptr};
  if (size == 0) return buffer;
  buffer.allocation = checked_allocation_of(buffer.range);
  // The check is a system call, so only messages that take far longer pay for it.
  if (buffer.kind() == GPUWIRE_MEMORY_PAGEABLE && size >= 1 * MiB && !is_mapped(buffer.range)) {
    throw Error{GPUWIRE_ERR_ARGUMENT,
                "the buffer of ",
                size,
                " bytes at ",
                data,
                " runs past the end of its allocation. Check the size and the offset."};
  }
  if (on_gpu(buffer.kind())) buffer.gpu = &gpus.owner_of(buffer.allocation);
  return buffer;
}

Event copy_out(const Buffer& buffer, size_t offset, Range chunk, gpuwire_memory kind) {
  const auto [from, strided] = buffer.at(offset, true);
  // An HCA reads a GPU chunk next, so the stores must be visible outside the GPU too.
  return start(buffer.gpu, {chunk.data, from, chunk.size,
                            on_gpu(kind) ? Direction::to_peer : Direction::to_host, strided});
}

Event copy_in(const Buffer& buffer, size_t offset, std::span<const std::byte> chunk,
              gpuwire_memory kind) {
  const auto [to, strided] = buffer.at(offset, false);
  const Direction on_device =
      buffer.kind() == GPUWIRE_MEMORY_MANAGED ? Direction::to_peer : Direction::within;
  return start(buffer.gpu, {to, chunk.data(), chunk.size(),
                            on_gpu(kind) ? on_device : Direction::from_host, strided});
}

}  // namespace gw
