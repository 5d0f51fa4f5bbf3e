#include "tools/bench/stream_timing.hpp"

#include "tools/bench/cases.hpp"
#include "tools/bench/kernels.hpp"

namespace gw::tools {
namespace {

constexpr std::array kSizes{size_t{8}, 4 * KiB, 64 * KiB, kLargestOnStream};

void clear(void* buffer) {
  cuda(cudaMemset(buffer, 0, kLargestOnStream));
  cuda(cudaDeviceSynchronize());
  mpi(MPI_Barrier(MPI_COMM_WORLD));
}

template <class T>
std::vector<T> read(const void* buffer, size_t size) {
  std::vector<T> values(size / sizeof(T));
  runtime::copy(values.data(), buffer, size);
  return values;
}

}  // namespace

Stream new_stream() {
  cudaStream_t stream = nullptr;
  cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

double time_steps(const std::function<void()>& step) {
  constexpr int kSteps = 100;
  const auto round = [&] {
    for (int i = 0; i < kSteps; ++i) step();
    cuda(cudaDeviceSynchronize());
  };
  return time_rounds(round).median / kSteps;
}

void time_messages(const char* method, void* buffer, cudaStream_t stream,
                   const std::function<void(size_t)>& send,
                   const std::function<void(size_t)>& receive) {
  auto* words = static_cast<uint64_t*>(buffer);
  launch_increment(words, 1, stream);  // Loads the kernel before any stream waits.
  cuda(cudaStreamSynchronize(stream));
  for (const size_t size : kSizes) {
    const std::string name = cat("kernel then ", size);
    uint64_t expected = 0;
    clear(buffer);
    const double time = time_steps([&] {
      if (rank() == 1) receive(size);
      launch_increment(words, size / sizeof *words, stream);
      send(size);
      if (rank() == 0) receive(size);
      expected += 2;
    });
    const auto actual = read<uint64_t>(buffer, size);
    require_right(actual.front() == expected && actual.back() == expected, name);
    report(name, method, time / 2);
  }
}

void time_puts_in_kernel(const char* method, void* word, const std::function<void(int)>& launch) {
  constexpr const char* kName = "put in a kernel";
  constexpr int kTrips = 1000;
  uint64_t expected = 0;
  clear(word);
  const Timing timing = time_rounds([&] {
    launch(kTrips);
    cuda(cudaDeviceSynchronize());
    expected += uint64_t{2} * kTrips;
  });
  require_right(read<uint64_t>(word, sizeof expected).front() == expected, kName);
  report(kName, method, timing.median / (2 * kTrips));
}

void time_allreduce(const char* method, void* in, void* out,
                    const std::function<void(size_t)>& sum) {
  const int ranks = size_of(MPI_COMM_WORLD);
  const std::vector<float> own(kLargestOnStream / sizeof(float),
                               static_cast<float>(2 * rank() + 1));
  runtime::copy(in, own.data(), kLargestOnStream);
  for (const size_t size : kSizes) {
    const std::string name = cat("stream allreduce of ", ranks, " ranks ", size);
    const size_t count = size / sizeof(float);
    clear(out);
    const double time = time_steps([&] { sum(count); });
    require_right(read<float>(out, size) == std::vector(count, static_cast<float>(ranks * ranks)),
                  name);
    report(name, method, time);
  }
}

int run_peer(int argc, char** argv, const char* name, const std::function<void(int, int)>& cases) {
  const auto run = [&] {
    if (!on_all_ranks(pick_gpu().has_value()))
      throw Error{GPUWIRE_ERR_ARGUMENT, "every rank needs a GPU."};
    return abort_on_failure(name, [&] { cases(rank(), size_of(MPI_COMM_WORLD)); });
  };
  return run_tool(
      argc, argv,
      {name, "Start it with mpirun. Prints lines of case,method,microseconds.", {}, run});
}

void require_success(int status, const char* call) {
  if (status != 0) throw Error{GPUWIRE_ERR_NETWORK, call, " has failed with status ", status, "."};
}

}  // namespace gw::tools
