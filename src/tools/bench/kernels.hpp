// The kernels that stand for a user's own.
#pragma once

#include <cstddef>
#include <cstdint>

struct CUstream_st;

namespace gw::tools {

/// packed[i] = spread[places[i]], or the other way round.
void launch_gather(double* spread, double* packed, const int* places, int count, bool pack);
void launch_increment(uint64_t* value, CUstream_st* stream);
/// Adds one to every word, and takes at least this long.
void launch_compute(uint64_t* words, size_t count, double microseconds, CUstream_st* stream);

}  // namespace gw::tools
