// gpuwire-pingpong: latency and bandwidth between two ranks, beside the alternatives.
#include <dlfcn.h>

#include <climits>
#include <set>

#include "tools/pingpong/bench.hpp"
#include "tools/pingpong/route_taken.hpp"
#include "tools/pingpong/summary.hpp"

namespace gw::tools {
namespace {

class PingPong {
 public:
  explicit PingPong(const Options& options) : options_{options} {}

  void run() {
    introduce();
    std::vector<gpuwire::Registration> registrations;
    for (std::byte* buffer : {bench_.inbound(), bench_.outbound()}) {
      if (options_.registered)
        registrations.push_back(context_.register_buffer(buffer, bench_.capacity()));
    }
    for (const size_t size : options_.sizes) {
      time_gpuwire(size);
      compare(size);
    }
    const Circumstances run{kinds_,
                            parse_settings(process_environment()),
                            Communicator::node_of(MPI_COMM_WORLD).size() == 2,
                            time_sliced_,
                            mpi_can_take_buffers_,
                            has_plugin_,
                            routes_};
    if (rank_ == 0) output_.finish(summarize(options_, output_.results(), run));
  }

 private:
  /// The route is taken after the tests, when the ranks have connected.
  void time_gpuwire(size_t size) {
    std::vector<Result> results;
    if (options_.times(Timed::gpuwire)) results = measure(bench_, *gpuwire_, size);
    if (results.empty() && !options_.times(Timed::limit)) return;
    const Route route = routes_[size] =
        route_taken(context_, {bench_.inbound(), size}, {bench_.outbound(), size});
    const std::string path = cat(name_of(route.path), '/', name_of(route.transport));
    const std::string why = cat(path, ": ", text_of(route.reason));
    if (explained_.insert(why).second) remark(why);
    if (!results.empty()) print(results, "gpuwire", path);
  }

  std::array<gpuwire_memory, 2> choose_kinds() const {
    const gpuwire_memory usual = have_gpus_ ? GPUWIRE_MEMORY_DEVICE : GPUWIRE_MEMORY_PAGEABLE;
    const auto kinds = options_.memory.value_or(std::array{usual, usual});
    Communicator::duplicate(MPI_COMM_WORLD).together([&] {
      if (gpu_ || kinds[rank_] == GPUWIRE_MEMORY_PAGEABLE) return;
      throw Error{GPUWIRE_ERR_ARGUMENT, name_of(kinds[rank_]), " memory needs a GPU (",
                  runtime::why_no_gpu(), "). Use --memory pageable."};
    });
    return kinds;
  }

  void introduce() {
    if (!have_gpus_ && !any_gpu_memory()) {
      remark(cat("No GPU, so these figures are for host memory (",
                 gpu_ ? "the other rank has none" : runtime::why_no_gpu(), ")"));
    }
    remark(cat(name_of(kinds_[0]), " memory to ", name_of(kinds_[1]), " memory; ",
               gpu_ ? gpu_->name + "; " : "", mpi_version()));
    if (time_sliced_ && any_gpu_memory()) {
      remark(
          cat("Warning: both ranks share one GPU without MPS, so they are time-sliced, at over "
              "100 us a message. Give each its own GPU, or ",
              kHowToStartMps, "."));
    }
    remark("medians; latency is one way; spread is the 10th to 90th percentile over the median");
    if (options_.times(Timed::mpi) && !mpi_can_take_buffers_)
      remark("this MPI has no CUDA support to compare with");
  }

  void compare(size_t size) {
    if (options_.times(Timed::by_hand) && size <= INT_MAX && any_gpu_memory()) {
      if (!staged_)
        staged_ =
            on_gpu(kinds_[rank_]) ? staged_by_hand(peer_, bench_.capacity()) : through_mpi(peer_);
      print(measure(bench_, *staged_, size), "by-hand", "cudaMemcpy+MPI");
    }
    if (options_.times(Timed::mpi) && size <= INT_MAX && mpi_can_take_buffers_)
      print(measure(bench_, *mpi_, size), "mpi", has_plugin_ ? "the plugin" : "MPI's own");
    if (options_.times(Timed::limit) && on_gpu(kinds_[0]) && on_gpu(kinds_[1]))
      limit(size, routes_.at(size).transport);
  }

  /// What the hardware under this transport can do without any protocol.
  void limit(size_t size, TransportId transport) {
    if (transport == TransportId::ipc) {
      print({{size, Test::latency, {}, {}, 1, bench_.bare_copy(size)}}, "limit", "copy in GPU");
      return;
    }
    if (!host_bench_) host_bench_.emplace(options_, GPUWIRE_MEMORY_PINNED);
    if (transport == TransportId::shm) {
      const Timing time = bench_.pcie_both_ways(size, host_bench_->outbound());
      print({{size, Test::latency, {}, {}, 1, time}}, "limit", "two-way PCIe");
    } else {
      print(measure(*host_bench_, *gpuwire_, size), "limit", "host memory");
    }
  }

  std::vector<Result> measure(Bench& bench, Method& method, size_t size) const {
    std::vector<Result> results;
    results.reserve(options_.tests.size());
    for (const Test test : options_.tests) results.push_back(bench.measure(method, test, size));
    return results;
  }

  void print(std::vector<Result> results, const char* method, const std::string& path) {
    for (Result& result : results) {
      result.method = method;
      result.path = path;
    }
    if (rank_ == 0) output_.add(results);
  }
  void remark(const std::string& text) {
    if (rank_ == 0) output_.remark(text);
  }
  bool any_gpu_memory() const { return on_gpu(kinds_[0]) || on_gpu(kinds_[1]); }

  const Options& options_;
  Output output_{options_};
  int rank_ = rank_in(MPI_COMM_WORLD);
  int peer_ = 1 - rank_;
  std::optional<runtime::GpuFacts> gpu_ = pick_gpu();
  bool have_gpus_ = on_all_ranks(gpu_.has_value());
  bool time_sliced_ = ranks_are_time_sliced(gpu_);
  std::array<gpuwire_memory, 2> kinds_ = choose_kinds();
  bool mpi_can_take_buffers_ = on_all_ranks(!on_gpu(kinds_[rank_]) || mpi_supports_cuda());
  bool has_plugin_ = dlsym(RTLD_DEFAULT, "gpuwire_mpi_get_counter") != nullptr;
  Bench bench_{options_, kinds_[rank_]};
  std::optional<Bench> host_bench_;
  gpuwire::Context context_{MPI_COMM_WORLD};
  std::unique_ptr<Method> gpuwire_ = through_gpuwire(context_, peer_);
  std::unique_ptr<Method> mpi_ = through_mpi(peer_);
  std::unique_ptr<Method> staged_;
  std::map<size_t, Route> routes_;
  std::set<std::string> explained_;
};

int run(const Options& options) {
  if (size_of(MPI_COMM_WORLD) != 2) {
    throw Error{GPUWIRE_ERR_ARGUMENT, "this needs 2 ranks, not ", size_of(MPI_COMM_WORLD),
                ". Run: mpirun -n 2 gpuwire-pingpong"};
  }
  PingPong test{options};
  // Closing the context is collective, so a failure is reported before the test is destroyed.
  return abort_on_failure("gpuwire-pingpong", [&] { test.run(); });
}

}  // namespace
}  // namespace gw::tools

int main(int argc, char** argv) {
  using namespace gw::tools;
  Options options;
  return run_tool(argc, argv,
                  {"gpuwire-pingpong",
                   "Usage: mpirun -n 2 gpuwire-pingpong [FLAGS]\n"
                   "Times messages between two ranks, checks their bytes and names their path.",
                   flags_for(options), [&] { return run(options); }});
}
