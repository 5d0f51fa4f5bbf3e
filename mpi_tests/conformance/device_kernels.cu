#include <gpuwire/device.cuh>

#include "conformance/device_kernels.hpp"

namespace gw::test {
namespace {

using gpuwire::device::Block;
using gpuwire::device::Thread;

template <class Group>
__device__ void put_part(const RingSteps& ring, unsigned group) {
  const size_t from = group * ring.part;
  const size_t to = ring.groups * ring.part + from;
  const size_t first = ring.part / 3;
  put(Group{}, ring.next, to, from, first);
  put_signal(Group{}, ring.next, to + first, from + first, ring.part - first);
}

__device__ void finish_step(const RingSteps& ring) {
  const size_t half = ring.groups * ring.part;
  wait(Block{}, ring.previous, ring.groups);
  flush(Block{}, ring.next);
  for (size_t i = Block::index(); i < half; i += Block::size())
    ring.buffer[i] = ring.buffer[half + i];
  put_signal(Block{}, ring.previous, 0, 0, 0);
  wait(Block{}, ring.next);
}

/// All the steps in one kernel, so that it reads again what the peer has overwritten.
__global__ void ring_of_threads(RingSteps ring) {
  for (int step = 0; step < ring.steps; ++step) {
    if (Block::index() < ring.groups) put_part<Thread>(ring, Block::index());
    finish_step(ring);
  }
}

__global__ void put_by_blocks(RingSteps ring) { put_part<Block>(ring, blockIdx.x); }
__global__ void finish(RingSteps ring) { finish_step(ring); }

__global__ void direct_store(gpuwire_device_channel channel, char byte, bool* mapped) {
  char* remote = gpuwire::device::pointer(channel);
  if ((*mapped = remote != nullptr)) *remote = byte;
  put_signal(Thread{}, channel, 0, 0, 0);
}

__global__ void one_put(gpuwire_device_channel channel, size_t to, size_t size, bool* result) {
  *result = put_signal(Block{}, channel, to, 0, size);
}

__global__ void one_wait(gpuwire_device_channel channel, bool* result) {
  *result = wait(Block{}, channel);
}

template <class... Kernels>
void load(Kernels... kernels) {
  cudaFuncAttributes attributes;
  if (((cudaFuncGetAttributes(&attributes, kernels) != cudaSuccess) || ...)) abort();
}

}  // namespace

void load_device_kernels() {
  load(ring_of_threads, put_by_blocks, finish, direct_store, one_put, one_wait);
}

void launch_ring(const RingSteps& ring, bool by_blocks, gpuwire_stream stream) {
  if (!by_blocks) return ring_of_threads<<<1, dim3(16, 8), 0, stream>>>(ring);
  for (int step = 0; step < ring.steps; ++step) {
    put_by_blocks<<<ring.groups, dim3(5, 7, 3), 0, stream>>>(ring);
    finish<<<1, 256, 0, stream>>>(ring);
  }
}

void launch_direct_store(const gpuwire_device_channel& channel, char byte, bool* mapped,
                         gpuwire_stream stream) {
  direct_store<<<1, 1, 0, stream>>>(channel, byte, mapped);
}

void launch_put(const gpuwire_device_channel& channel, size_t to, size_t size, bool* result,
                gpuwire_stream stream) {
  one_put<<<2, 64, 0, stream>>>(channel, to, size, result);
}

void launch_wait(const gpuwire_device_channel& channel, bool* result, gpuwire_stream stream) {
  one_wait<<<1, 64, 0, stream>>>(channel, result);
}

}  // namespace gw::test
