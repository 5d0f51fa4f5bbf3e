#pragma once

#include "collective/call.hpp"

namespace gw {

/// A call, ready to run on the GPU.
struct Task {
  Schedule schedule;
  std::vector<Buffer> areas = std::vector<Buffer>(static_cast<size_t>(Area::first_block));
  std::shared_ptr<const Layout> padded;  ///< Of a reduction's elements, if they have padding.
  size_t result_size = 0;
  Gpu* gpu = nullptr;  ///< Null if this rank has no bytes there.
  kernel::ReduceOp reduce_op{};
  uint64_t signature = 0;  ///< Equal on ranks whose calls agree.
};

/// True if the call has bytes, and none in GPU memory. A rank without bytes goes along with the
/// others, unless it has never used a GPU. Needs no lock. A reduction must be one that the GPU has.
bool lies_on_host(const CollectiveCall& call, const Gpus& gpus);
/// Empty unless gpuwire can do this rank's part. The call must have no fault. A call that only
/// moves data may have host buffers, but only host buffers only if it `takes_host`.
std::optional<Task> task_for(const CollectiveCall& call, const Tree& tree, Gpus& gpus,
                             bool takes_host);

}  // namespace gw
