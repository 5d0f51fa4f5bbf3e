#include "collective/call.hpp"

namespace gw {
namespace {

const char* fault_of(const Operand& operand) {
  if (operand.blocks == 0) return nullptr;
  if (operand.data == MPI_IN_PLACE) return "MPI_IN_PLACE is not allowed for this buffer";
  for (int i = 0; operand.types != nullptr && i < operand.blocks; ++i) {
    if (operand.counts[i] > 0 && is_null_type(operand.types[i])) return "a datatype is null";
  }
  if (is_null_type(operand.type)) return "a datatype is null";
  if (operand.data == nullptr && operand.count > 0 && is_predefined_type(operand.type))
    return "a buffer is a null pointer";
  bool negative = operand.count < 0;
  if (operand.counts.given())
    operand.for_each_block([&](MPI_Count, MPI_Count count) { negative |= count < 0; });
  return negative ? "a count is negative, or an array of counts or displacements is null" : nullptr;
}

/// Missing arrays show as a negative count.
Operand varying(const void* data, MPI_Datatype type, int blocks, CountArray counts,
                CountArray places) {
  return {data, type, blocks, counts.given() && places.given() ? 0 : -1, counts, places};
}

Operand of_many_types(const void* data, const MPI_Datatype* types, int blocks, CountArray counts,
                      CountArray places) {
  Operand operand =
      varying(data, MPI_BYTE, blocks, types != nullptr ? counts : CountArray{}, places);
  if (operand.count == 0) operand.types = types;
  return operand;
}

/// Some MPIs accept a null type for no elements. A rank that gives one must still take part in the
/// agreement.
Operand tolerating_null(Operand operand) {
  if (operand.type != MPI_DATATYPE_NULL) return operand;
  bool empty = true;
  operand.for_each_block([&](MPI_Count, MPI_Count count) { empty &= count == 0; });
  if (empty) operand.type = MPI_BYTE;
  return operand;
}

CollectiveCall exchange(CollectiveCall::Kind kind, CallRanks self, const Operand& in,
                        const Operand& out) {
  const bool in_place = in.data == MPI_IN_PLACE;
  return {kind, self, in_place ? Operand{} : tolerating_null(in), tolerating_null(out), in_place};
}

/// `all` has a block for each rank.
CollectiveCall rooted(CollectiveCall::Kind kind, CallRanks self, Operand own, Operand all,
                      int root) {
  const bool in_place = own.data == MPI_IN_PLACE && self.is_root(root);
  own = self.is_leaf(root) && !in_place ? tolerating_null(own) : Operand{};
  all = self.is_root(root) ? tolerating_null(all) : Operand{};
  const bool gathers = kind == CollectiveCall::gather;
  return {kind, self, gathers ? own : all, gathers ? all : own, in_place, root};
}

CollectiveCall among_neighbors(CallRanks self, const Operand& in, const Operand& out) {
  return {CollectiveCall::neighbor, self, tolerating_null(in), tolerating_null(out)};
}

CollectiveCall reduction(CollectiveCall::Kind kind, CallRanks self, Operand in, const Operand& out,
                         MPI_Op op, int root = 0) {
  const bool in_place = in.data == MPI_IN_PLACE && out.blocks > 0;
  if (in_place) in.data = out.data;
  return {kind, self, in, out, in_place, root, op};
}

}  // namespace

Typed Operand::block(int i) const {
  const MPI_Count length = counts.given() ? counts[i] : count;
  if (length == 0) return {data, 0, MPI_BYTE};
  if (types != nullptr) return {pointer_to(address_of(data) + places[i]), length, types[i]};
  const MPI_Count place = places.given() ? places[i] : i * count;
  return {pointer_to(address_of(data) + place * extent_of(type)), length, type};
}

const char* CollectiveCall::name() const {
  return std::array{"bcast",  "allgather", "alltoall",       "gather", "scatter", "neighbor",
                    "reduce", "allreduce", "reduce_scatter", "scan",   "exscan"}[kind];
}

const char* CollectiveCall::fault() const {
  if (root < 0 || root >= self.size) return "the root is not a rank";
  if (reduces() && op == MPI_OP_NULL) return "the operation is null";
  const char* found = fault_of(in);
  return found != nullptr ? found : fault_of(out);
}

std::optional<kernel::ReduceOp> CollectiveCall::reduce_op() const {
  return reduces() ? reduce_op_of(op, in.type) : std::nullopt;
}

std::vector<std::shared_ptr<void>> CollectiveCall::keep_types() {
  std::vector<std::shared_ptr<void>> kept;
  const auto keep = [&](MPI_Datatype& type) {
    if (is_predefined_type(type)) return;
    GW_MPI(Type_dup, type, &type);
    kept.push_back(std::make_shared<OwnedType>(type));
  };
  for (Operand* operand : {&in, &out}) {
    if (operand->blocks > 0) keep(operand->type);
    if (operand->types == nullptr) continue;
    const auto types = std::make_shared<std::vector<MPI_Datatype>>(operand->blocks);
    for (int i = 0; i < operand->blocks; ++i) keep((*types)[i] = operand->block(i).type);
    operand->types = types->data();
    kept.push_back(types);
  }
  return kept;
}

void CollectiveCall::check_blocks(Gpus& gpus) const {
  for (const Operand* operand : {&in, &out}) {
    if (operand->types != nullptr) {
      for (int i = 0; i < operand->blocks; ++i) gpu_buffer(operand->block(i), gpus);
      continue;
    }
    operand->for_each_block([&](MPI_Count place, MPI_Count count) {
      const uintptr_t origin = address_of(operand->data) + place * extent_of(operand->type);
      gpu_buffer({pointer_to(origin), count, operand->type}, gpus);
    });
  }
}

void CollectiveCall::move_to(Stage& stage) {
  const auto add = [&](Use use, Operand& operand) {
    if (operand.blocks == 0) return;
    MPI_Count total = 0;
    operand.for_each_block([&](MPI_Count, MPI_Count count) { total += count; });
    if (reduces()) {
      stage.add_terms(use, operand.data, total, operand.type);
    } else if (operand.types != nullptr) {
      stage.add_w(use, operand.data, operand.blocks, operand.counts, operand.places, operand.types);
    } else if (operand.places.given()) {
      stage.add_v(use, operand.data, operand.blocks, operand.counts, operand.places, operand.type);
    } else {
      stage.add(use, operand.data, total, operand.type);
    }
  };
  if (in_place && reduces()) {
    add(Use::update, in);
    out.data = in.data;
    return;
  }
  add(Use::read, in);
  // The block of a neighbour that is MPI_PROC_NULL is not written.
  const bool keeps_some = in_place || kind == neighbor;
  add(keeps_some ? Use::update : kind == bcast && self.is_root(root) ? Use::read : Use::write, out);
}

namespace calls {

CollectiveCall bcast(CallRanks self, In data, Count count, Type type, int root) {
  const int blocks = self.is_root(root) || self.is_leaf(root) ? 1 : 0;
  return {
      CollectiveCall::bcast, self, {}, tolerating_null({data, type, blocks, count}), false, root};
}

CollectiveCall allgather(CallRanks self, In in, Count n, Type t, In out, Count m, Type u) {
  return exchange(CollectiveCall::allgather, self, {in, t, 1, n}, {out, u, self.peers(), m});
}

CollectiveCall allgatherv(CallRanks self, In in, Count n, Type t, In out, CountArray m,
                          CountArray at, Type u) {
  return exchange(CollectiveCall::allgather, self, {in, t, 1, n},
                  varying(out, u, self.peers(), m, at));
}

CollectiveCall alltoall(CallRanks self, In in, Count n, Type t, In out, Count m, Type u) {
  return exchange(CollectiveCall::alltoall, self, {in, t, self.peers(), n},
                  {out, u, self.peers(), m});
}

CollectiveCall alltoallv(CallRanks self, In in, CountArray n, CountArray from, Type t, In out,
                         CountArray m, CountArray to, Type u) {
  return exchange(CollectiveCall::alltoall, self, varying(in, t, self.peers(), n, from),
                  varying(out, u, self.peers(), m, to));
}

CollectiveCall alltoallw(CallRanks self, In in, CountArray n, CountArray from, Types t, In out,
                         CountArray m, CountArray to, Types u) {
  return exchange(CollectiveCall::alltoall, self, of_many_types(in, t, self.peers(), n, from),
                  of_many_types(out, u, self.peers(), m, to));
}

CollectiveCall gather(CallRanks self, In in, Count n, Type t, In out, Count m, Type u, int root) {
  return rooted(CollectiveCall::gather, self, {in, t, 1, n}, {out, u, self.peers(), m}, root);
}

CollectiveCall gatherv(CallRanks self, In in, Count n, Type t, In out, CountArray m, CountArray at,
                       Type u, int root) {
  return rooted(CollectiveCall::gather, self, {in, t, 1, n}, varying(out, u, self.peers(), m, at),
                root);
}

CollectiveCall scatter(CallRanks self, In in, Count n, Type t, In out, Count m, Type u, int root) {
  return rooted(CollectiveCall::scatter, self, {out, u, 1, m}, {in, t, self.peers(), n}, root);
}

CollectiveCall scatterv(CallRanks self, In in, CountArray n, CountArray at, Type t, In out, Count m,
                        Type u, int root) {
  return rooted(CollectiveCall::scatter, self, {out, u, 1, m}, varying(in, t, self.peers(), n, at),
                root);
}

CollectiveCall neighbor_allgather(CallRanks self, In in, Count n, Type t, In out, Count m, Type u) {
  return among_neighbors(self, {in, t, std::min(self.destinations, 1), n},
                         {out, u, self.sources, m});
}

CollectiveCall neighbor_allgatherv(CallRanks self, In in, Count n, Type t, In out, CountArray m,
                                   CountArray at, Type u) {
  return among_neighbors(self, {in, t, std::min(self.destinations, 1), n},
                         varying(out, u, self.sources, m, at));
}

CollectiveCall neighbor_alltoall(CallRanks self, In in, Count n, Type t, In out, Count m, Type u) {
  return among_neighbors(self, {in, t, self.destinations, n}, {out, u, self.sources, m});
}

CollectiveCall neighbor_alltoallv(CallRanks self, In in, CountArray n, CountArray from, Type t,
                                  In out, CountArray m, CountArray to, Type u) {
  return among_neighbors(self, varying(in, t, self.destinations, n, from),
                         varying(out, u, self.sources, m, to));
}

CollectiveCall neighbor_alltoallw(CallRanks self, In in, CountArray n, CountArray from, Types t,
                                  In out, CountArray m, CountArray to, Types u) {
  return among_neighbors(self, of_many_types(in, t, self.destinations, n, from),
                         of_many_types(out, u, self.sources, m, to));
}

CollectiveCall scan(CallRanks self, In in, In out, Count n, Type t, MPI_Op op) {
  return reduction(CollectiveCall::scan, self, {in, t, 1, n}, {out, t, 1, n}, op);
}

CollectiveCall exscan(CallRanks self, In in, In out, Count n, Type t, MPI_Op op) {
  const int results = self.rank > 0 || in == MPI_IN_PLACE ? 1 : 0;
  return reduction(CollectiveCall::exscan, self, {in, t, 1, n}, {out, t, results, n}, op);
}

CollectiveCall reduce(CallRanks self, In in, In out, Count n, Type t, MPI_Op op, int root) {
  return reduction(CollectiveCall::reduce, self, {in, t, self.is_leaf(root) ? 1 : 0, n},
                   {out, t, self.is_root(root) ? 1 : 0, n}, op, root);
}

CollectiveCall allreduce(CallRanks self, In in, In out, Count n, Type t, MPI_Op op) {
  return reduction(CollectiveCall::allreduce, self, {in, t, 1, n}, {out, t, 1, n}, op);
}

CollectiveCall reduce_scatter_block(CallRanks self, In in, In out, Count n, Type t, MPI_Op op) {
  return reduction(CollectiveCall::reduce_scatter, self, {in, t, self.size, n}, {out, t, 1, n}, op);
}

CollectiveCall reduce_scatter(CallRanks self, In in, In out, CountArray n, Type t, MPI_Op op) {
  return reduction(CollectiveCall::reduce_scatter, self, {in, t, self.size, 0, n},
                   {out, t, 1, n.given() ? n[self.rank] : -1}, op);
}

}  // namespace calls
}  // namespace gw
