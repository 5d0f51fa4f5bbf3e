// What the figures of a comparison mean, in a few lines.
#pragma once

#include "tools/pingpong/output.hpp"

namespace gw::tools {

inline constexpr const char* kHowToStartMps =
    "run 'nvidia-cuda-mps-control -d' and try again; 'echo quit | nvidia-cuda-mps-control' stops "
    "it";

/// What a run has found out besides its times.
struct Circumstances {
  bool gpu_memory = false;   ///< At either end.
  bool time_sliced = false;  ///< The ranks share a GPU without MPS.
  bool mpi_takes_buffers = false;
  gpuwire::Route smallest{};  ///< The routes of the smallest and the largest message.
  gpuwire::Route largest{};
};

/// The path, the ratio to each alternative, and the one thing that would make it faster.
/// Empty unless gpuwire and something else were timed.
std::vector<std::string> summarize(const Options& options, const std::vector<Result>& results,
                                   const Circumstances& run);

}  // namespace gw::tools
