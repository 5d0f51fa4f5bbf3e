// What the figures of a comparison mean, in a few lines.
#pragma once

#include <map>

#include "base/settings.hpp"
#include "core/route.hpp"
#include "tools/pingpong/output.hpp"

namespace gw::tools {

inline constexpr const char* kHowToStartMps =
    "run 'nvidia-cuda-mps-control -d' and try again; 'echo quit | nvidia-cuda-mps-control' stops "
    "it";

/// What a run has found out besides its times.
struct Circumstances {
  std::array<gpuwire_memory, 2> kinds;
  Settings settings;
  bool same_node;
  bool time_sliced;  ///< The ranks share a GPU without MPS.
  bool mpi_takes_buffers;
  bool has_plugin;
  std::map<size_t, Route> routes;  ///< By the size of the message.
};

/// The path, the ratio to each alternative, and the one thing that would make it faster.
/// Empty unless gpuwire and something else were timed.
std::vector<std::string> summarize(const Options& options, const std::vector<Result>& results,
                                   const Circumstances& run);

}  // namespace gw::tools
