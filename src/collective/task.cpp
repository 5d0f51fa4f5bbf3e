#include "collective/task.hpp"

#include "collective/algorithms.hpp"

namespace gw {
namespace {

using algorithms::Block;

/// From the first element of an operand that is used to the last.
struct Hull {
  explicit Hull(const Operand& operand)
      : typed{operand.data, operand.blocks * operand.count, operand.type} {
    if (!operand.counts.given()) return;
    if (operand.types != nullptr) {  // Its first bytes stand for all.
      for (int i = 0; i < operand.blocks && typed.count == 0; ++i) {
        if (const Typed block = operand.block(i); bytes_in(block.type) > 0) typed = block;
      }
      return;
    }
    MPI_Count end = 0;
    operand.for_each_block([&](MPI_Count place, MPI_Count count) {
      if (count == 0) return;
      first = typed.count == 0 ? place : std::min(first, place);
      end = typed.count == 0 ? place + count : std::max(end, place + count);
      typed.count = end - first;
    });
    typed.origin = pointer_to(address_of(operand.data) + first * extent_of(operand.type));
  }

  Typed typed;
  MPI_Count first = 0;
};

/// An operand's blocks, within the areas of a task.
struct Packed {
  Packed(const Operand& operand, Area area, Task& task, Gpus& gpus) {
    if (operand.blocks == 0) return;
    blocks.reserve(operand.blocks);
    for (int i = 0; operand.types != nullptr && i < operand.blocks; ++i) {
      const auto own = static_cast<Area>(task.areas.size());
      const Buffer& buffer = task.areas.emplace_back(check_typed_buffer(operand.block(i), gpus));
      total += blocks.emplace_back(Block{0, buffer.range.size, own}).size;
    }
    if (operand.types != nullptr) return;
    Hull hull{operand};
    const MPI_Count element = task.padded ? task.padded->extent() : bytes_in(operand.type);
    if (task.padded) hull.typed = {hull.typed.origin, hull.typed.count * element, MPI_BYTE};
    if (hull.typed.count > 0)
      task.areas[static_cast<size_t>(area)] = check_typed_buffer(hull.typed, gpus);
    operand.for_each_block([&](MPI_Count place, MPI_Count count) {
      total += blocks
                   .emplace_back(Block{static_cast<size_t>((place - hull.first) * element),
                                       static_cast<size_t>(count * element)})
                   .size;
    });
  }

  std::vector<Block> blocks;
  size_t total = 0;
};

/// False unless the areas with bytes are on one GPU, or in host memory if the call can use that.
bool find_gpu(const CollectiveCall& call, Task& task) {
  for (const Buffer& area : task.areas) {
    if (area.range.size == 0 || (area.gpu == nullptr && !call.reduces())) continue;
    if (area.gpu == nullptr || (task.gpu != nullptr && area.gpu != task.gpu)) return false;
    task.gpu = area.gpu;
  }
  return task.gpu == nullptr || task.gpu->has_kernels();
}

/// True if a rank sends itself another size than it receives.
bool is_uneven(const CollectiveCall& call, const Packed& in, const Packed& out) {
  if (call.in_place || in.blocks.empty() || out.blocks.empty()) return false;
  if (call.kind == CollectiveCall::scatter) return out.total != in.blocks[call.self.rank].size;
  return (call.kind == CollectiveCall::allgather || call.kind == CollectiveCall::gather) &&
         in.total != out.blocks[call.self.rank].size;
}

Schedule schedule_for(const CollectiveCall& call, const Tree& tree, const Packed& in,
                      const Packed& out) {
  switch (call.kind) {
    case CollectiveCall::bcast:
      return algorithms::bcast(tree, out.total, call.root);
    case CollectiveCall::allgather:
      return algorithms::allgather(tree, out.blocks, call.in_place);
    case CollectiveCall::alltoall:
      return algorithms::alltoall(tree, in.blocks, out.blocks, call.in_place);
    case CollectiveCall::gather:
      return algorithms::gather(tree, out.blocks, in.total, call.root);
    case CollectiveCall::scatter:
      return algorithms::scatter(tree, in.blocks, out.total, call.root);
    case CollectiveCall::scan:
    case CollectiveCall::exscan:
      return algorithms::scan(tree, in.total, call.kind == CollectiveCall::scan, call.in_place);
    case CollectiveCall::reduce:
      return algorithms::reduce(tree, in.total, call.root, call.in_place);
    case CollectiveCall::allreduce:
      return algorithms::allreduce(tree, in.total, call.in_place);
    default:
      return algorithms::reduce_scatter(tree, in.blocks, call.in_place);
  }
}

uint64_t signature_of(const CollectiveCall& call, const Task& task, size_t total) {
  constexpr uint64_t kMixer = 0x9e3779b97f4a7c15;
  const bool swaps = call.kind == CollectiveCall::alltoall;
  const bool differs = (swaps && call.out.counts.given()) || call.kind == CollectiveCall::gather ||
                       call.kind == CollectiveCall::scatter;
  uint64_t signature = differs ? 0 : total;
  for (const int part :
       {int{call.kind}, call.root, swaps && call.in_place ? 1 : 0,
        static_cast<int>(task.reduce_op.data_type), static_cast<int>(task.reduce_op.op)})
    signature = signature * kMixer + part;
  return signature;
}

/// The MPI packs many tiny blocks into a few messages, which outweighs a pass through the host.
bool is_too_fine(const Schedule& schedule) {
  constexpr size_t kManyMessages = 512;
  size_t bytes = 0;
  for (const Schedule::Action& action : schedule.actions()) bytes += action.size;
  return schedule.actions().size() > kManyMessages && bytes < schedule.actions().size() * KiB;
}

}  // namespace

bool lies_on_host(const CollectiveCall& call, const Gpus& gpus) {
  const Hull in{call.in};
  const Hull out{call.out};
  if (in.typed.count == 0 && out.typed.count == 0)
    return !gpus.any() && !is_gpu_pointer(call.in.data) && !is_gpu_pointer(call.out.data);
  // Blocks may lie far apart, so only the first is sure to be in a buffer.
  const auto on_gpu = [&](const Typed& t) {
    return t.count > 0 &&
           (call.reduces() ? is_gpu_pointer(t.origin) : lies_on_gpu({t.origin, 1, t.type}));
  };
  return !on_gpu(out.typed) && ((call.in_place && out.typed.count > 0) || !on_gpu(in.typed));
}

std::optional<Task> task_for(const CollectiveCall& call, const Tree& tree, Gpus& gpus,
                             bool takes_host) {
  Task task;
  if (const auto reduce_op = call.reduce_op()) {
    task.reduce_op = *reduce_op;
    if (kernel::is_padded(reduce_op->data_type)) {
      const auto type = datatype_of(call.in.type);
      task.padded = {type, &type->layout};
    }
  } else if (call.reduces()) {
    return std::nullopt;
  }
  // This also keeps the types of host memory from being flattened.
  if ((call.reduces() || !takes_host) && lies_on_host(call, gpus)) return std::nullopt;
  const Packed in{call.in, Area::input, task, gpus};
  const Packed out{call.out, Area::output, task, gpus};
  // Staging gives these the meaning that the MPI would. Blocks at displacements may share a base.
  const bool aliased = !call.in_place && in.total > 0 && out.total > 0 &&
                       call.in.data == call.out.data && call.in.types == nullptr;
  if (!find_gpu(call, task) || aliased || is_uneven(call, in, out)) return std::nullopt;
  task.schedule = schedule_for(call, tree, in, out);
  if (!call.reduces() && is_too_fine(task.schedule)) return std::nullopt;
  task.result_size = out.total;
  task.signature = signature_of(call, task, call.reduces() ? in.total : out.total);
  return task;
}

}  // namespace gw
