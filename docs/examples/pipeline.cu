// Stream-ordered transfers: numbers go round a ring and are summed, and the CPU waits only once.
#include <cuda_runtime.h>
#include <gpuwire/stream.hpp>

#include <cstdio>

namespace {

constexpr int kBlocks = 64;
constexpr int kThreads = 256;
constexpr size_t kCount = kBlocks * kThreads;
constexpr size_t kSize = kCount * sizeof(int);

void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error{cudaGetErrorString(result)};
}

__global__ void produce(int* out, int value) { out[blockIdx.x * kThreads + threadIdx.x] = value; }
__global__ void consume(int* in) { in[blockIdx.x * kThreads + threadIdx.x] *= 2; }

bool run(int rank, int ranks) {
  const gpuwire::Context context{MPI_COMM_WORLD};
  const gpuwire::Memory memory = context.alloc(2 * kSize);
  int* out = static_cast<int*>(memory.get());
  int* in = out + kCount;
  const int left = (rank + ranks - 1) % ranks;
  const int right = (rank + 1) % ranks;
  cudaStream_t stream = cudaStreamPerThread;

  const gpuwire::Reducer reducer{context};  // collective

  const gpuwire::Queue queue{context, {left, right}};  // collective
  produce<<<kBlocks, kThreads, 0, stream>>>(out, rank + 1);
  queue.group({{GPUWIRE_SEND, right, out, kSize}, {GPUWIRE_RECEIVE, left, in, kSize}}, stream);
  consume<<<kBlocks, kThreads, 0, stream>>>(in);

  reducer.allreduce(in, out, kCount, MPI_INT, MPI_SUM, stream);

  std::vector<int> sums(kCount);
  check(cudaMemcpyAsync(sums.data(), out, kSize, cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  queue.check();
  reducer.check();
  return sums == std::vector<int>(kCount, ranks * (ranks + 1));
}

}  // namespace

int main(int argc, char** argv) {
  int level = 0;
  int rank = 0;
  int ranks = 0;
  int gpus = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  int status = 77;
  if (cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0) {
    check(cudaSetDevice(rank % gpus));
    status = run(rank, ranks) ? 0 : 1;
  } else {
    std::puts("pipeline: skipped, because there is no GPU.");
  }
  MPI_Finalize();
  return status;
}
