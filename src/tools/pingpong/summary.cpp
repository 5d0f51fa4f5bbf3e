#include "tools/pingpong/summary.hpp"

#include <algorithm>
#include <iomanip>

#include "core/route.hpp"

namespace gw::tools {
namespace {

/// The times of one test, at the smallest and the largest size.
class Comparison {
 public:
  Comparison(const Options& options, const std::vector<Result>& results)
      : results_{results}, test_{std::ranges::min(options.tests)} {
    const auto [smallest, largest] = std::ranges::minmax(options.sizes);
    sizes_ = {smallest};
    if (largest != smallest) sizes_.push_back(largest);
  }

  Test test() const { return test_; }

  std::string paths(const Circumstances& run) const {
    const auto text = [](const gpuwire::Route& route, size_t size) {
      return cat(name_of(route.path), " over ", route.transport, " at ", size_text(size));
    };
    const std::string last = text(run.largest, sizes_.back());
    return sizes_.size() == 1 ? last : cat(text(run.smallest, sizes_.front()), ", ", last);
  }

  /// Empty if the method was not timed.
  std::string ratios_to(std::string_view method) const {
    std::string text;
    for (const size_t size : sizes_) {
      const Result* ours = find("gpuwire", size);
      const Result* other = find(method, size);
      if (ours == nullptr || other == nullptr) continue;
      const double speed = other->time.median / ours->time.median;
      const double factor = std::max(speed, 1 / speed);
      const std::string ratio = cat(std::fixed, std::setprecision(factor < 10 ? 1 : 0), factor,
                                    speed > 1 ? " times as fast" : " times as slow");
      text += cat(text.empty() ? "" : ", and ", factor < 1.05 ? "level" : ratio, " at ",
                  size_text(size));
    }
    return text;
  }

 private:
  const Result* find(std::string_view method, size_t size) const {
    const auto found = std::ranges::find_if(results_, [&](const Result& result) {
      return result.method == method && result.size == size && result.test == test_;
    });
    return found != results_.end() ? &*found : nullptr;
  }

  const std::vector<Result>& results_;
  Test test_;
  std::vector<size_t> sizes_;
};

std::string advice(const Circumstances& run) {
  if (!run.gpu_memory)
    return "use GPU memory, on nodes that have GPUs. gpuwire has little to add on host memory";
  const auto because = [&](Reason reason) {
    return std::string_view{run.largest.reason} == text_of(reason);
  };
  if (run.time_sliced && run.largest.path == GPUWIRE_PATH_IPC)
    return cat("the ranks share one GPU, so let them overlap under MPS: ", kHowToStartMps);
  if (because(Reason::forced))
    return "unset GPUWIRE_PATH, GPUWIRE_TRANSPORT and GPUWIRE_NETWORK, which hold it to this path";
  if (because(Reason::one_end_on_host)) return "keep both buffers in GPU memory";
  if (because(Reason::same_node) || because(Reason::gpudirect)) {
    return "this is the quickest path already. In a time step, queue the messages on a stream, "
           "which saves the wait for each kernel (docs/streams.md)";
  }
  if (because(Reason::small)) {
    return "small messages are quickest within a node or by GPUDirect RDMA over verbs; "
           "'mpirun -n 2 gpuwire-info' says what is missing";
  }
  return run.largest.reason;  // The other reasons name their cure.
}

}  // namespace

std::vector<std::string> summarize(const Options& options, const std::vector<Result>& results,
                                   const Circumstances& run) {
  if (!options.times(Timed::gpuwire) || options.methods.size() == 1) return {};
  const Comparison times{options, results};
  std::vector<std::string> lines{
      cat("Summary of the ", kTestNames[static_cast<size_t>(times.test())], " test"),
      cat("  Path: ", times.paths(run), ".")};
  const auto against = [&](std::string_view method, std::string_view name) {
    if (const std::string ratios = times.ratios_to(method); !ratios.empty())
      lines.push_back(cat("  Against ", name, ", gpuwire is ", ratios, "."));
  };
  against("by-hand", "cudaMemcpy and MPI by hand");
  against("mpi", "plain MPI calls");
  if (options.times(Timed::mpi) && !run.mpi_takes_buffers)
    lines.emplace_back("  This MPI has no CUDA support, so it cannot send these buffers itself.");
  const auto limit = std::ranges::find(results.rbegin(), results.rend(), "limit", &Result::method);
  if (limit != results.rend()) against("limit", cat("the limit (", limit->path, ")"));
  lines.push_back(cat("  To make it faster: ", advice(run), "."));
  return lines;
}

}  // namespace gw::tools
