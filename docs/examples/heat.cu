// A 3-D heat solver with periodic edges, in four forms that give the same bits.
//
//   mpirun -n 4 gpuwire-run heat [CELLS_PER_AXIS [STEPS]]
//
// mpi     packs the faces by hand and passes GPU pointers to MPI, which the plugin serves
// plan    exchanges the halo by a plan, while the interior is computed; the CPU never waits
// graph   captures two steps of that form and replays them
// kernel  has the kernel that computes the faces put them into the neighbours' memory
#include <cuda_runtime.h>
#include <gpuwire/device.cuh>
#include <gpuwire/stream.hpp>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <vector>

namespace {

void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error{cudaGetErrorString(result)};
}

/// Cells along each axis, or a place among them. The last axis is the fastest.
struct Cells {
  int at[3];
  __host__ __device__ size_t count() const { return size_t(at[0]) * at[1] * at[2]; }
  __host__ __device__ Cells padded() const { return {{at[0] + 2, at[1] + 2, at[2] + 2}}; }
  __host__ __device__ size_t index(const Cells& p) const {
    return (size_t(p.at[0]) * at[1] + p.at[1]) * at[2] + p.at[2];
  }
};

__device__ void update(const double* u, double* next, Cells whole, Cells p) {
  const size_t i = whole.index(p);
  const size_t row = whole.at[2];
  const size_t plane = row * whole.at[1];
  next[i] = u[i] + 0.125 * (u[i - 1] + u[i + 1] + u[i - row] + u[i + row] + u[i - plane] +
                            u[i + plane] - 6 * u[i]);
}

/// The cells that need no ghost cell.
__device__ void update_inner_cells(const double* u, double* next, int n) {
  const int z = blockIdx.x * blockDim.x + threadIdx.x + 2;
  const int y = blockIdx.y * blockDim.y + threadIdx.y + 2;
  for (int x = blockIdx.z * 4 + 2; x < min(n, blockIdx.z * 4 + 6) && y < n && z < n; ++x) {
    update(u, next, {{n + 2, n + 2, n + 2}}, {{x, y, z}});
  }
}

__global__ void update_interior(const double* u, double* next, int n) {
  update_inner_cells(u, next, n);
}

/// This thread's cell on face blockIdx.y, `depth` cells in from the ghost layer.
__device__ Cells face_cell(int n, int depth) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const int across = blockIdx.y % 2 == 0 ? depth : n + 1 - depth;
  const int a = i / n + 1;
  const int b = i % n + 1;
  return blockIdx.y / 2 == 0   ? Cells{{across, a, b}}
         : blockIdx.y / 2 == 1 ? Cells{{a, across, b}}
                               : Cells{{a, b, across}};
}

__global__ void update_faces(const double* u, double* next, int n) {
  if (blockIdx.x * blockDim.x + threadIdx.x < n * n)
    update(u, next, {{n + 2, n + 2, n + 2}}, face_cell(n, 1));
}

__global__ void copy_faces(double* u, double* faces, int n, bool pack) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n * n) return;
  double& cell = u[Cells{{n + 2, n + 2, n + 2}}.index(face_cell(n, pack ? 1 : 0))];
  double& packed = faces[blockIdx.y * n * n + i];
  (pack ? packed : cell) = pack ? cell : packed;
}

/// The channel's buffer has three sets of faces, which the steps take in turn: a neighbour that is
/// a step ahead then never writes what this rank still reads. A face has arrived before its set
/// comes round again, so no put needs a flush either.
struct Halo {
  static constexpr int kSets = 3;
  static constexpr int kFacesInSet = 12;  ///< Six that come in, and six that go out.

  gpuwire_device_channel neighbours[6];
  double* buffer;
  int n;

  __device__ size_t incoming(int step, int side) const {
    return size_t(step % kSets * kFacesInSet + side) * n * n;
  }
  __device__ size_t outgoing(int step, int side) const { return incoming(step, 6 + side); }
};

/// Each block of the neighbours' faces comes with a signal. Six threads wait for them.
__global__ void update_interior_and_wait(const double* u, double* next,
                                         const __grid_constant__ Halo halo, int blocks_in_face) {
  update_inner_cells(u, next, halo.n);
  const bool last =
      blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y && blockIdx.z + 1 == gridDim.z;
  if (last && threadIdx.y == 0 && threadIdx.x < 6)
    wait(gpuwire::device::Thread{}, halo.neighbours[threadIdx.x], blocks_in_face);
}

/// The value beside cell `p`, from a neighbour's face if it lies outside this rank's cells.
__device__ double beside(const double* u, const Halo& halo, int step, Cells p, int side) {
  const int n = halo.n;
  const int axis = side / 2;
  p.at[axis] += side % 2 == 0 ? -1 : 1;
  if (p.at[axis] >= 1 && p.at[axis] <= n) return u[Cells{{n + 2, n + 2, n + 2}}.index(p)];
  const int a = p.at[axis == 0 ? 1 : 0] - 1;
  const int b = p.at[axis == 2 ? 1 : 2] - 1;
  return halo.buffer[halo.incoming(step, side) + a * n + b];
}

/// Computes the faces that `step` starts from, and puts them. Step 0 starts from those in `u`.
__global__ void update_and_put_faces(const double* u, double* next,
                                     const __grid_constant__ Halo halo, int step) {
  const int n = halo.n;
  const int side = blockIdx.y;
  const int first = blockIdx.x * blockDim.x;
  const int count = min(n * n - first, blockDim.x);
  const size_t from = halo.outgoing(step, side) + first;
  const size_t to = halo.incoming(step, side ^ 1) + first;
  if (threadIdx.x < count) {
    const Cells p = face_cell(n, 1);
    const size_t i = Cells{{n + 2, n + 2, n + 2}}.index(p);
    const auto at = [&](int towards) { return beside(u, halo, step - 1, p, towards); };
    double value = u[i];
    if (step > 0)
      next[i] = value += 0.125 * (at(4) + at(5) + at(2) + at(3) + at(0) + at(1) - 6 * value);
    halo.buffer[from + threadIdx.x] = value;
  }
  put_signal(gpuwire::device::Block{}, halo.neighbours[side], to * sizeof(double),
             from * sizeof(double), count * sizeof(double));
}

double first_value(int x, int y, int z) { return (x * 7 + y * 13 + z * 29) % 64; }

class Solver {
 public:
  Solver(MPI_Comm grid, int n) : grid_{grid}, n_{n}, whole_{Cells{{n, n, n}}.padded()} {
    std::array<int, 3> periodic{};
    MPI_Cart_get(grid, 3, ranks_.at, periodic.data(), place_.at);
    check(cudaStreamCreate(&stream_));
    for (double*& field : u_) check(cudaMalloc(&field, whole_.count() * sizeof(double)));
    check(cudaMalloc(&faces_, faces_size()));
    for (int side = 0; side < 6; side += 2)
      MPI_Cart_shift(grid, side / 2, 1, &neighbours_[side], &neighbours_[side + 1]);
  }

  void step_by_mpi(int from) {
    const int face = n_ * n_;
    double* incoming = faces_ + 6 * face;
    copy_faces<<<face_blocks(), 256, 0, stream_>>>(u_[from], faces_, n_, true);
    check(cudaStreamSynchronize(stream_));
    interior(from);
    std::array<MPI_Request, 12> requests{};
    for (int side = 0; side < 6; ++side) {
      MPI_Irecv(incoming + side * face, face, MPI_DOUBLE, neighbours_[side], side ^ 1, grid_,
                &requests[side]);
      MPI_Isend(faces_ + side * face, face, MPI_DOUBLE, neighbours_[side], side, grid_,
                &requests[6 + side]);
    }
    MPI_Waitall(12, requests.data(), MPI_STATUSES_IGNORE);
    copy_faces<<<face_blocks(), 256, 0, stream_>>>(u_[from], incoming, n_, false);
    faces(from);
  }

  gpuwire::Plan plan_for(const gpuwire::Context& context, int from) {
    void* field = u_[from];
    return {context, grid_, {{n_, n_, n_}, 1, 0, MPI_DOUBLE, 1, &field}};
  }

  /// The limit: a step without its exchange.
  void step_alone(int from) {
    interior(from);
    faces(from);
  }

  void step_by_plan(const gpuwire::Plan& plan, int from) {
    plan.start(stream_);
    interior(from);
    plan.finish(stream_);
    faces(from);
  }

  gpuwire::Channel open_channel(const gpuwire::Context& context) {
    gpuwire::Channel channel{context, neighbours_, faces_, faces_size()};
    halo_ = {{}, faces_, n_};
    for (int side = 0; side < 6; ++side) halo_.neighbours[side] = channel.device(neighbours_[side]);
    return channel;
  }

  void step_by_kernels(int step) {
    const double* u = u_[step % 2];
    double* next = u_[1 - step % 2];
    if (step == 0) update_and_put_faces<<<face_blocks(), 256, 0, stream_>>>(u, next, halo_, 0);
    update_interior_and_wait<<<interior_blocks(), dim3(64, 4), 0, stream_>>>(u, next, halo_,
                                                                             face_blocks().x);
    update_and_put_faces<<<face_blocks(), 256, 0, stream_>>>(u, next, halo_, step + 1);
  }

  cudaGraphExec_t capture(const std::function<void()>& work) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t runnable = nullptr;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    work();
    check(cudaStreamEndCapture(stream_, &graph));
    check(cudaGraphInstantiate(&runnable, graph));
    check(cudaGraphDestroy(graph));
    return runnable;
  }
  void launch(cudaGraphExec_t graph) { check(cudaGraphLaunch(graph, stream_)); }

  /// Runs from the first values. Returns the field, and the microseconds for each step.
  std::pair<std::vector<double>, double> run(int steps, const std::function<void()>& two_steps) {
    std::vector<double> field(whole_.count());
    each_cell([&](size_t i, Cells global) {
      field[i] = first_value(global.at[0], global.at[1], global.at[2]);
    });
    check(cudaMemcpy(u_[0], field.data(), field.size() * sizeof(double), cudaMemcpyHostToDevice));
    two_steps();
    check(cudaStreamSynchronize(stream_));
    MPI_Barrier(grid_);
    const double start = MPI_Wtime();
    for (int step = 2; step < steps; step += 2) two_steps();
    check(cudaStreamSynchronize(stream_));
    const double time = (MPI_Wtime() - start) * 1e6 / (steps - 2);
    check(cudaMemcpy(field.data(), u_[0], field.size() * sizeof(double), cudaMemcpyDeviceToHost));
    return {field, time};
  }

  /// Compares with the whole grid, solved by this rank alone.
  bool is_right(const std::vector<double>& field, int steps);

 private:
  dim3 face_blocks() const { return dim3((n_ * n_ + 255) / 256, 6); }
  dim3 interior_blocks() const { return dim3((n_ + 61) / 64, (n_ + 1) / 4, (n_ + 1) / 4); }
  size_t faces_size() const { return sizeof(double) * Halo::kSets * Halo::kFacesInSet * n_ * n_; }
  void interior(int from) {
    update_interior<<<interior_blocks(), dim3(64, 4), 0, stream_>>>(u_[from], u_[1 - from], n_);
  }
  void faces(int from) {
    update_faces<<<face_blocks(), 256, 0, stream_>>>(u_[from], u_[1 - from], n_);
  }

  void each_cell(const std::function<void(size_t, Cells)>& visit) const {
    for (int i = 0; i < n_ * n_ * n_; ++i) {
      const int x = i / n_ / n_, y = i / n_ % n_, z = i % n_;
      visit(whole_.index({{x + 1, y + 1, z + 1}}),
            {{place_.at[0] * n_ + x, place_.at[1] * n_ + y, place_.at[2] * n_ + z}});
    }
  }

  MPI_Comm grid_;
  int n_;
  Cells whole_;
  Cells ranks_{};
  Cells place_{};
  cudaStream_t stream_ = nullptr;
  std::array<double*, 2> u_{};
  double* faces_ = nullptr;
  std::vector<int> neighbours_ = std::vector<int>(6);
  Halo halo_{};
};

__global__ void update_alone(const double* u, double* next, Cells all) {
  const size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= all.count()) return;
  const auto beside = [&](int axis, int step) {
    Cells p{{int(i / all.at[2] / all.at[1]), int(i / all.at[2] % all.at[1]), int(i % all.at[2])}};
    p.at[axis] = (p.at[axis] + step + all.at[axis]) % all.at[axis];
    return u[all.index(p)];
  };
  next[i] = u[i] + 0.125 * (beside(2, -1) + beside(2, 1) + beside(1, -1) + beside(1, 1) +
                            beside(0, -1) + beside(0, 1) - 6 * u[i]);
}

bool Solver::is_right(const std::vector<double>& field, int steps) {
  const Cells all{{ranks_.at[0] * n_, ranks_.at[1] * n_, ranks_.at[2] * n_}};
  std::vector<double> values(all.count());
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = first_value(int(i / all.at[2] / all.at[1]), int(i / all.at[2] % all.at[1]),
                            int(i % all.at[2]));
  }
  const size_t size = values.size() * sizeof(double);
  std::array<double*, 2> u{};
  for (double*& copy : u) check(cudaMalloc(&copy, size));
  check(cudaMemcpy(u[0], values.data(), size, cudaMemcpyHostToDevice));
  for (int step = 0; step < steps; ++step)
    update_alone<<<(values.size() + 255) / 256, 256>>>(u[step % 2], u[1 - step % 2], all);
  check(cudaMemcpy(values.data(), u[0], size, cudaMemcpyDeviceToHost));
  for (double* copy : u) check(cudaFree(copy));
  bool right = true;
  each_cell(
      [&](size_t i, Cells global) { right = right && field[i] == values[all.index(global)]; });
  return right;
}

bool solve(MPI_Comm grid, int rank, int n, int steps) {
  const gpuwire::Context context{grid};
  Solver solver{grid, n};
  const std::array plans{solver.plan_for(context, 0), solver.plan_for(context, 1)};
  const auto by_mpi = [&] {
    for (const int from : {0, 1}) solver.step_by_mpi(from);
  };
  const auto by_plan = [&] {
    for (const int from : {0, 1}) solver.step_by_plan(plans[from], from);
  };
  // The plan goes first, so that CUDA loads the kernels while an exchange is waiting.
  const auto plan = solver.run(steps, by_plan);
  const auto mpi = solver.run(steps, by_mpi);
  cudaGraphExec_t two_steps = solver.capture(by_plan);
  const auto graph = solver.run(steps, [&] { solver.launch(two_steps); });
  check(cudaGraphExecDestroy(two_steps));
  const gpuwire::Channel channel = solver.open_channel(context);
  const auto kernel = solver.run(steps, [&, step = 0]() mutable {
    for (int i = 0; i < 2; ++i) solver.step_by_kernels(step++);
  });
  channel.check();
  const auto limit = solver.run(steps, [&] {
    for (const int from : {0, 1}) solver.step_alone(from);
  });
  for (const gpuwire::Plan& each : plans) each.check();
  for (const auto& [form, result] : {std::pair{"mpi", &mpi},
                                     {"plan", &plan},
                                     {"graph", &graph},
                                     {"kernel", &kernel},
                                     {"limit", &limit}}) {
    if (rank == 0) std::printf("heat,%s,%.2f\n", form, result->second);
  }
  return solver.is_right(mpi.first, steps) && plan.first == graph.first &&
         solver.is_right(plan.first, steps) && solver.is_right(kernel.first, steps);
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
  const int n = argc > 1 ? std::atoi(argv[1]) : 128;
  const int steps = argc > 2 ? std::atoi(argv[2]) : 200;
  int status = 0;
  if (n < 4 || n > 1000 || steps < 4 || steps % 2 != 0) {
    if (rank == 0)
      std::fprintf(stderr, "heat: give 4 to 1000 cells, and an even number of steps from 4.\n");
    status = 2;
  } else if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) {
    if (rank == 0) std::puts("heat: skipped, because there is no GPU.");
    status = 77;
  } else {
    check(cudaSetDevice(rank % gpus));
    std::array shape{0, 0, 0};
    MPI_Comm grid = MPI_COMM_NULL;
    MPI_Dims_create(ranks, 3, shape.data());
    MPI_Cart_create(MPI_COMM_WORLD, 3, shape.data(), std::array{1, 1, 1}.data(), 0, &grid);
    if (!solve(grid, rank, n, steps)) {
      std::fprintf(stderr, "heat: rank %d has a wrong result.\n", rank);
      status = 1;
    }
    MPI_Comm_free(&grid);
  }
  MPI_Finalize();
  return status;
}
