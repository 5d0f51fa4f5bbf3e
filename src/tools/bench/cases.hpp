// The groups of cases. Each prints lines of "case,method,microseconds" on rank 0. The method `mpi`
// is plain MPI: the plugin under gpuwire-run, and otherwise the MPI's own CUDA support.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdio>

#include "tools/common/pattern.hpp"
#include "tools/common/timing.hpp"
#include "tools/common/tool.hpp"

namespace gw::tools {

void datatype_cases();
void host_cases();
void stream_cases();
void stream_collective_cases();
void pipeline_cases();
void collective_cases();
void exchange_cases();
void step_cases();
void window_cases();
void host_collective_cases();
/// With 100 messages outstanding, and with `most`.
void outstanding_cases(int most);

/// Whether to go without the plugin. The two take turns, because the machine drifts by more than
/// they differ.
inline constexpr std::array kTurns{true, false, true, false, true, false};

inline int rank() { return rank_in(MPI_COMM_WORLD); }

inline void report(const std::string& name, const char* method, double microseconds) {
  if (rank() == 0) std::printf("%s,%s,%.3f\n", name.c_str(), method, microseconds);
  std::fflush(stdout);
}

inline void cuda(cudaError_t result) {
  if (result != cudaSuccess) throw Error{GPUWIRE_ERR_CUDA, cudaGetErrorString(result)};
}

inline void mpi(int code) { check_mpi(code, "an MPI call"); }

inline void require_right(bool right, const std::string& name) {
  if (!right) throw Error{GPUWIRE_ERR_NETWORK, "WRONG DATA in ", name};
}

/// The time of the slowest rank. A barrier, which is not timed, keeps a root from running ahead.
inline double time_collective(const std::function<void()>& call) {
  double time = time_rounds(call, {}, [] { GW_MPI(Barrier, MPI_COMM_WORLD); }).median;
  GW_MPI(Allreduce, MPI_IN_PLACE, &time, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return time;
}

/// Rank 0 sends first. Returns the time one way.
inline double ping_pong(const std::function<void()>& send, const std::function<void()>& receive) {
  const bool first = rank() == 0;
  const auto round = [&] {
    (first ? send : receive)();
    (first ? receive : send)();
  };
  return time_rounds(round).median / 2;
}

}  // namespace gw::tools
