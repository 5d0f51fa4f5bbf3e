#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <cstdio>
#include <cstdlib>

#include "base/mpi.hpp"

namespace gw::fuzz {

inline void require(bool condition, const char* promise) {
  if (condition) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

inline void start_mpi() { GW_MPI(Init, nullptr, nullptr); }

}  // namespace gw::fuzz
