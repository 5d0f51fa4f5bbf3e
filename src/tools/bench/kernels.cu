#include "tools/bench/kernels.hpp"

#include <gpuwire/device.cuh>

namespace gw::tools {
namespace {

__global__ void gather(double* spread, double* packed, const int* places, int count, bool pack) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) (pack ? packed[i] : spread[places[i]]) = pack ? spread[places[i]] : packed[i];
}

__global__ void increment(uint64_t* words, size_t count) { words[count - 1] = ++words[0]; }

__global__ void round_trips(gpuwire_device_channel channel, uint64_t* word, int trips, bool first) {
  const gpuwire::device::Thread thread;
  for (int trip = 0; trip < trips; ++trip) {
    if (!first) wait(thread, channel);
    ++*word;
    put_signal(thread, channel, 0, 0, sizeof *word);
    if (first) wait(thread, channel);
  }
}

__device__ uint64_t nanoseconds() {
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void compute(uint64_t* words, size_t count, uint64_t duration) {
  const uint64_t start = nanoseconds();
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    ++words[i];
  while (nanoseconds() - start < duration) {
  }
}

}  // namespace

void launch_gather(double* spread, double* packed, const int* places, int count, bool pack) {
  gather<<<(count + 255) / 256, 256>>>(spread, packed, places, count, pack);
}

void launch_increment(uint64_t* words, size_t count, CUstream_st* stream) {
  increment<<<1, 1, 0, stream>>>(words, count);
}

void launch_round_trips(const gpuwire_device_channel& channel, uint64_t* word, int trips,
                        bool first, CUstream_st* stream) {
  round_trips<<<1, 1, 0, stream>>>(channel, word, trips, first);
}

void launch_compute(uint64_t* words, size_t count, double microseconds, CUstream_st* stream) {
  compute<<<64, 512, 0, stream>>>(words, count, static_cast<uint64_t>(microseconds * 1000));
}

}  // namespace gw::tools
