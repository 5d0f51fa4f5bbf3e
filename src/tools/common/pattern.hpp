// Data that shows whether every byte arrived in its place.
#pragma once

#include <cstdint>
#include <optional>

#include "base/units.hpp"

namespace gw::tools {

/// Writes a sequence that does not repeat and differs for each seed, to any kind of memory.
void fill_pattern(Range range, uint64_t seed);
/// The offset of the first byte that fill_pattern would not have written.
std::optional<size_t> first_mismatch(Range range, uint64_t seed);

}  // namespace gw::tools
