// An ordinary CUDA and MPI program, which names nothing of gpuwire.
//
//   nvcc -ccbin mpicxx plain_mpi.cu -o plain_mpi && mpirun -n 2 gpuwire-run ./plain_mpi
#include <cuda_runtime.h>
#include <mpi.h>

#include <cstdio>
#include <vector>

namespace {

constexpr int kBlocks = 256;
constexpr int kThreads = 256;
constexpr int kCount = kBlocks * kThreads;
constexpr size_t kSize = kCount * sizeof(int);
constexpr int kNoGpu = 77;

__global__ void fill(int* data, int value) { data[blockIdx.x * kThreads + threadIdx.x] = value; }

// MPI's own errors end the job, by its default error handler.
void require(bool condition, const char* failure) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", failure);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

void check(cudaError_t result) { require(result == cudaSuccess, cudaGetErrorString(result)); }

void expect(const int* data, int value) {
  std::vector<int> values(kCount);
  check(cudaMemcpy(values.data(), data, kSize, cudaMemcpyDeviceToHost));
  require(values == std::vector<int>(kCount, value), "wrong data");
}

void choose_gpu(int gpus) {
  MPI_Comm node;
  int local_rank = 0;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
  MPI_Comm_rank(node, &local_rank);
  check(cudaSetDevice(local_rank % gpus));
  MPI_Comm_free(&node);
}

struct Ring {
  MPI_Comm comm;
  int rank, ranks, left, right;
  int *out, *in, *interior;
  cudaStream_t stream;

  void exchange() const {
    fill<<<kBlocks, kThreads, 0, stream>>>(out, rank);
    check(cudaStreamSynchronize(stream));  // MPI does not wait for streams.
    MPI_Sendrecv(out, kCount, MPI_INT, right, 0, in, kCount, MPI_INT, left, 0, comm,
                 MPI_STATUS_IGNORE);
    expect(in, left);
  }

  void overlap() const {
    MPI_Request requests[2];
    MPI_Irecv(in, kCount, MPI_INT, right, 0, comm, &requests[0]);
    MPI_Isend(out, kCount, MPI_INT, left, 0, comm, &requests[1]);
    fill<<<kBlocks, kThreads, 0, stream>>>(interior, 1);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);  // The messages move while the kernel runs.
    check(cudaStreamSynchronize(stream));
    expect(in, right);
  }

  void reduce() const {
    MPI_Allreduce(MPI_IN_PLACE, interior, kCount, MPI_INT, MPI_SUM, comm);
    expect(interior, ranks);
  }

  void put() const {
    MPI_Win window;
    MPI_Win_create(in, kSize, sizeof(int), MPI_INFO_NULL, comm, &window);
    MPI_Win_fence(0, window);
    MPI_Put(interior, kCount, MPI_INT, right, 0, kCount, MPI_INT, window);
    MPI_Win_fence(0, window);  // Every stream now sees the data.
    MPI_Win_free(&window);
    expect(in, ranks);
  }
};

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) {
    std::puts("plain_mpi: skipped, because there is no GPU.");
    MPI_Finalize();
    return kNoGpu;
  }
  choose_gpu(gpus);

  Ring ring{};
  ring.comm = MPI_COMM_WORLD;
  ring.stream = cudaStreamPerThread;
  MPI_Comm_rank(ring.comm, &ring.rank);
  MPI_Comm_size(ring.comm, &ring.ranks);
  ring.left = (ring.rank + ring.ranks - 1) % ring.ranks;
  ring.right = (ring.rank + 1) % ring.ranks;
  for (int** buffer : {&ring.out, &ring.in, &ring.interior}) check(cudaMalloc(buffer, kSize));
  ring.exchange();
  ring.overlap();
  ring.reduce();
  ring.put();
  for (int* buffer : {ring.out, ring.in, ring.interior}) check(cudaFree(buffer));
  return MPI_Finalize();
}
