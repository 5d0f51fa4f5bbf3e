#include "tools/pingpong/summary.hpp"

#include <algorithm>
#include <iomanip>

namespace gw::tools {
namespace {

std::string in_words(const Route& route) {
  constexpr std::array<const char*, kPathNames.size()> kWords{
      "host buffers", "CUDA IPC", "GPUDirect RDMA", "pinned host memory", "host to host"};
  return cat(kWords.at(route.path), " (", name_of(route.path), '/', name_of(route.transport), ')');
}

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
    std::string text;
    for (const size_t size : sizes_)
      text +=
          cat(text.empty() ? "" : ", and ", in_words(run.routes.at(size)), " at ", size_text(size));
    return text;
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

/// The variable that keeps GPU messages off their quickest path, or null.
const char* restricting_setting(const Circumstances& run) {
  const Settings& settings = run.settings;
  const gpuwire_path quickest = run.same_node ? GPUWIRE_PATH_IPC : GPUWIRE_PATH_RDMA;
  if (settings.managed_is_host && std::ranges::count(run.kinds, GPUWIRE_MEMORY_MANAGED) > 0)
    return "GPUWIRE_MANAGED";
  if (run.routes.rbegin()->second.path == quickest) return nullptr;
  if (run.same_node && settings.all_remote) return "GPUWIRE_ALL_REMOTE";
  if (settings.path.value_or(quickest) != quickest) return "GPUWIRE_PATH";
  if (run.same_node) return settings.transport ? "GPUWIRE_TRANSPORT" : nullptr;
  if (settings.transport == TransportId::mpi) return "GPUWIRE_TRANSPORT";
  return settings.network == TransportId::mpi ? "GPUWIRE_NETWORK" : nullptr;
}

std::string advice(const Circumstances& run) {
  const Route& largest = run.routes.rbegin()->second;
  if (std::ranges::none_of(run.kinds, on_gpu))
    return "use GPU memory, on nodes that have GPUs. gpuwire has little to add on host memory";
  if (!std::ranges::all_of(run.kinds, on_gpu)) return "keep both buffers in GPU memory";
  if (const char* name = restricting_setting(run))
    return cat("unset ", name, ", which keeps these messages off the quickest path");
  if (run.time_sliced)
    return cat("the ranks share one GPU, so let them overlap under MPS: ", kHowToStartMps);
  const bool is_small = largest.reason == Reason::small;
  if (is_small && !run.same_node) {
    return "small messages are quickest by GPUDirect RDMA over verbs, and "
           "gpuwire-info on these two nodes says what that lacks";
  }
  if (is_small && std::ranges::count(run.kinds, GPUWIRE_MEMORY_DEVICE) < 2)
    return "use cudaMalloc memory, which CUDA can share between ranks";
  if (is_small || largest.reason == Reason::same_node || largest.reason == Reason::gpudirect) {
    return "no setting would help. In a time step, queue the messages on a stream, "
           "which saves the wait for each kernel (docs/streams.md)";
  }
  return text_of(largest.reason);  // The other reasons name their cure.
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
  against("mpi", run.has_plugin ? "MPI calls under gpuwire's own plugin" : "the MPI's own calls");
  if (options.times(Timed::mpi) && !run.mpi_takes_buffers)
    lines.emplace_back("  This MPI has no CUDA support, so it cannot send these buffers itself.");
  against("limit", "a bare transfer with no protocol");
  lines.push_back(cat("  To make it faster: ", advice(run), "."));
  return lines;
}

}  // namespace gw::tools
