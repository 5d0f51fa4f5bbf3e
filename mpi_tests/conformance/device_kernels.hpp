// Kernels that use gpuwire/device.cuh, for device_test.cpp.
#pragma once

#include <gpuwire/stream.h>

namespace gw::test {

/// The buffer has a half that goes out and a half that comes in, each of `groups` parts.
struct RingSteps {
  gpuwire_device_channel next;
  gpuwire_device_channel previous;
  char* buffer;
  size_t part;
  unsigned groups;
  int steps;
};

/// Before any kernel waits, since loading one may wait for the GPU.
void load_device_kernels();
/// In each step the outgoing half moves one rank on. Each thread, or each block, puts one part.
void launch_ring(const RingSteps& ring, bool by_blocks, gpuwire_stream stream);
/// Sets `*mapped`, and if that is true stores the byte at the peer. Then it signals.
void launch_direct_store(const gpuwire_device_channel& channel, char byte, bool* mapped,
                         gpuwire_stream stream);
void launch_put(const gpuwire_device_channel& channel, size_t to, size_t size, bool* result,
                gpuwire_stream stream);
void launch_wait(const gpuwire_device_channel& channel, bool* result, gpuwire_stream stream);

}  // namespace gw::test
