#include "device/layout.hpp"
#include "device/stream_work.hpp"

namespace gw {

std::pair<kernel::StridedSegment, uint32_t> segment_of(const Copy& copy, const kernel::Run* runs) {
  static const kernel::Shape in_a_row = Layout::bytes(16).shape();
  const bool packs = copy.strided.is_source;
  kernel::StridedSegment item{
      copy.strided.layout != nullptr ? copy.strided.layout->shape() : in_a_row,
      address_of(packs ? copy.from : copy.to),
      pointer_to(address_of(packs ? copy.to : copy.from)),
      copy.strided.offset,
      static_cast<uint32_t>(copy.size),
      0,
      0,
      packs};
  item.shape.runs = runs;
  const uint64_t bits =
      item.shape.unit | item.origin | address_of(item.packed) | item.first | item.size;
  item.shape.unit = static_cast<uint32_t>(bits & -bits);
  // One unit for each thread is quickest, until the blocks no longer fit on the GPU at once.
  constexpr size_t kMostBlocks = 1024;
  const size_t units = copy.size / item.shape.unit;
  item.units_per_block = static_cast<uint32_t>(round_up(units / kMostBlocks + 1, kernel::kThreads));
  return {item, static_cast<uint32_t>(divide_up(units, item.units_per_block))};
}

}  // namespace gw
