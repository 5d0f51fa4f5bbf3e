#include "tools/bench/kernels.hpp"

namespace gw::tools {
namespace {

__global__ void gather(double* spread, double* packed, const int* places, int count, bool pack) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) (pack ? packed[i] : spread[places[i]]) = pack ? spread[places[i]] : packed[i];
}

__global__ void increment(uint64_t* value) { ++*value; }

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

void launch_increment(uint64_t* value, CUstream_st* stream) {
  increment<<<1, 1, 0, stream>>>(value);
}

void launch_compute(uint64_t* words, size_t count, double microseconds, CUstream_st* stream) {
  compute<<<64, 512, 0, stream>>>(words, count, static_cast<uint64_t>(microseconds * 1000));
}

}  // namespace gw::tools
