// The kernels that stand for a user's own.
#pragma once

#include <gpuwire/device_channel.h>

#include <cstddef>
#include <cstdint>

struct CUstream_st;

namespace gw::tools {

/// packed[i] = spread[places[i]], or the other way round.
void launch_gather(double* spread, double* packed, const int* places, int count, bool pack);
/// Adds one to the first word, and copies it to the last.
void launch_increment(uint64_t* words, size_t count, CUstream_st* stream);
/// A ping-pong of the first word of the channel's buffer, which grows by one before each put.
void launch_round_trips(const gpuwire_device_channel& channel, uint64_t* word, int trips,
                        bool first, CUstream_st* stream);
/// Adds one to every word, and takes at least this long.
void launch_compute(uint64_t* words, size_t count, double microseconds, CUstream_st* stream);

}  // namespace gw::tools
