// The kernel that packs and unpacks datatypes. Compiles for host and GPU.
#pragma once

#include "device/kernels/copy.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not available in device code.
namespace gw::kernel {

inline constexpr unsigned kMostLoops = 4;

/// Bytes in a row. The next run's start tells how many.
struct Run {
  int64_t offset;
  uint64_t start;  ///< Among the packed bytes of its list.
};

struct Loop {
  uint64_t count;
  int64_t stride;
};

struct Shape {
  const Run* runs;  ///< Not read if there is only one.
  uint64_t run_count;
  uint64_t run_size;  ///< 0 unless all are equally long.
  uint64_t list_size;
  int64_t first_offset;
  int64_t extent;
  uint32_t unit;  ///< A power of two, up to 16, that divides every offset and length.
  uint32_t loop_count;
  Loop loops[kMostLoops];
};

struct StridedSegment {
  Shape shape;
  uintptr_t origin;
  std::byte* packed;
  uint64_t first;  ///< The offset, among all the packed bytes, of `packed`.
  uint32_t size;
  uint32_t units_per_block;
  uint32_t first_block;
  bool packs;
};

using StridedOne = Batch<StridedSegment, 1>;
using StridedMany = Batch<StridedSegment, 16>;

/// Where the list of runs lies on its `turn`-th repetition.
GW_DEVICE int64_t offset_of_list(const Loop* loops, unsigned count, int64_t extent, uint64_t turn) {
  int64_t offset = 0;
  for (unsigned i = 0; i < count; ++i) {
    const uint64_t outer = turn / loops[i].count;
    offset += static_cast<int64_t>(turn - outer * loops[i].count) * loops[i].stride;
    turn = outer;
  }
  return offset + static_cast<int64_t>(turn) * extent;
}

GW_DEVICE int64_t offset_of(const Shape& shape, uint64_t packed_offset) {
  const uint64_t turn = packed_offset / shape.list_size;
  const uint64_t within = packed_offset - turn * shape.list_size;
  const int64_t base = offset_of_list(shape.loops, shape.loop_count, shape.extent, turn);
  if (shape.run_count == 1) return base + shape.first_offset + static_cast<int64_t>(within);
  uint64_t low = shape.run_size != 0 ? within / shape.run_size : 0;
  for (uint64_t high = shape.run_size != 0 ? low : shape.run_count - 1; low < high;) {
    const uint64_t middle = (low + high + 1) / 2;
    if (shape.runs[middle].start <= within) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  const Run run = shape.runs[low];
  return base + run.offset + static_cast<int64_t>(within - run.start);
}

template <class Unit>
GW_DEVICE void move_units(const StridedSegment& segment, Thread thread) {
  const uint64_t first = uint64_t{thread.block - segment.first_block} * segment.units_per_block;
  const uint64_t units = segment.size / sizeof(Unit);
  for (uint64_t i = first + thread.index; i < first + segment.units_per_block && i < units;
       i += thread.count) {
    auto* spread = reinterpret_cast<Unit*>(
        segment.origin + offset_of(segment.shape, segment.first + i * sizeof(Unit)));
    Unit* packed = reinterpret_cast<Unit*>(segment.packed) + i;
    *(segment.packs ? packed : spread) = *(segment.packs ? spread : packed);
  }
}

GW_DEVICE void work(const StridedSegment& segment, Thread thread) {
  switch (segment.shape.unit) {
    case 16:
      return move_units<Wide>(segment, thread);
    case 8:
      return move_units<uint64_t>(segment, thread);
    case 4:
      return move_units<uint32_t>(segment, thread);
    case 2:
      return move_units<uint16_t>(segment, thread);
    default:
      return move_units<uint8_t>(segment, thread);
  }
}

}  // namespace gw::kernel
// NOLINTEND(modernize-avoid-c-arrays)
