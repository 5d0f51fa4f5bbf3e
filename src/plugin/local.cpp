// Calls that involve no other rank: packing and local reduction.
#include "collective/reduce_op.hpp"
#include "memory/staging.hpp"
#include "plugin/staged.hpp"
#include "plugin/wrap.hpp"

namespace gw::plugin {
namespace {

/// Of one element. `representation` is null for the MPI's own.
MPI_Count packed_size(const char* representation, MPI_Datatype type) {
  if (representation == nullptr) return bytes_in(type);
  MPI_Aint size = 0;
  pass_on(PMPI_Pack_external_size(representation, 1, type, &size));
  return size;
}

/// Both buffers are on one GPU.
void move_on_gpu(const Buffer& typed, const Buffer& row, bool packs) {
  for (size_t offset = 0; offset < row.range.size; offset += kMaxFragment) {
    const auto [origin, strided] = typed.at(offset, packs);
    std::byte* bytes = row.range.data + offset;
    await(*row.gpu, row.gpu->copy({packs ? bytes : origin, packs ? origin : bytes,
                                   std::min(kMaxFragment, row.range.size - offset),
                                   Direction::to_peer, strided}));
  }
}

/// The buffers are on two GPUs, or one of them is in host memory.
void move_through_host(const Buffer& from, const Buffer& to) {
  const Settings& settings = plugin().worker().settings;
  Pools& pools = plugin().worker().runtime->pools;
  if (to.gpu == nullptr) return download(from, to, pools, settings);
  if (from.gpu == nullptr) return upload(to, from, pools, settings);
  const size_t most = std::min<size_t>(from.range.size, kStagedChunk);
  BounceBuffer bounce{most};
  bounce.note_written(most);
  for (size_t offset = 0; offset < from.range.size; offset += most) {
    const size_t size = std::min(most, from.range.size - offset);
    const Buffer chunk{{bounce.data(), size}, {}};
    download(from.part(offset, size), chunk, pools, settings);
    upload(to.part(offset, size), chunk, pools, settings);
  }
}

/// run(spread, count, type, packed, size, position) makes the MPI's call. Without a
/// `representation` the bytes do not change, so the MPI is not needed.
template <class Spread, class Packed, class Count, class Size>
int convert(const char* call, MPI_Comm comm, const char* representation, Spread* spread,
            Count count, MPI_Datatype type, Packed* packed, Size size, Size* position,
            const auto& run) {
  constexpr bool kPacks = std::is_const_v<Spread>;
  return guarded(call, ErrorTarget::comm(comm), [&] {
    if (count <= 0 || type == MPI_DATATYPE_NULL || position == nullptr ||
        (!lies_on_gpu({spread, count, type}) &&
         !lies_on_gpu({advanced(packed, *position), size - *position, MPI_BYTE})))
      return run(spread, count, type, packed, size, position);
    const MPI_Count each = packed_size(representation, type);
    if (*position < 0 || count * each > size - *position) {
      throw Error{GPUWIRE_ERR_TRUNCATED,
                  "the packed buffer is too small. Size it with MPI_Pack_size."};
    }
    if (representation == nullptr) {
      Worker& worker = plugin().worker();
      const Buffer typed = check_typed_buffer({spread, count, type}, worker.gpus());
      const Buffer row = check_buffer(advanced(packed, *position), count * each, worker.gpus());
      *position += static_cast<Size>(row.range.size);
      if (typed.gpu == row.gpu) {
        move_on_gpu(typed, row, kPacks);
      } else {
        move_through_host(kPacks ? typed : row, kPacks ? row : typed);
        report_staged(worker, {call, StagedCall::packing}, row.range.size);
      }
      return MPI_SUCCESS;
    }
    const StagedCall staged{call, StagedCall::external_packing};
    stage_in_chunks(staged, count, each, [&](Stage& stage, MPI_Count first, MPI_Count n) {
      Spread* elements = advanced(spread, first * extent_of(type));
      Packed* bytes = advanced(packed, *position);
      MPI_Datatype element_type = type;
      MPI_Datatype byte_type = MPI_BYTE;
      stage.add(kPacks ? Use::read : Use::write, elements, n, element_type);
      stage.add(kPacks ? Use::write : Use::read, bytes, n * each, byte_type);
      Size done = 0;
      pass_on(run(elements, static_cast<Count>(n), element_type, bytes, static_cast<Size>(n * each),
                  &done));
      *position += done;
      return true;
    });
    return MPI_SUCCESS;
  });
}

int pack(auto call, const void* in, auto count, MPI_Datatype type, void* out, auto size,
         auto* position, MPI_Comm comm) {
  return convert(call.name, comm, nullptr, in, count, type, out, size, position,
                 [&](auto... arguments) { return call(arguments..., comm); });
}

int unpack(auto call, const void* in, auto size, auto* position, void* out, auto count,
           MPI_Datatype type, MPI_Comm comm) {
  return convert(call.name, comm, nullptr, out, count, type, in, size, position,
                 [&](void* to, auto n, MPI_Datatype t, const void* from, auto length, auto* at) {
                   return call(from, length, at, to, n, t, comm);
                 });
}

int pack_external(auto call, const char* format, const void* in, auto count, MPI_Datatype type,
                  void* out, auto size, auto* position) {
  return convert(call.name, MPI_COMM_WORLD, format, in, count, type, out, size, position,
                 [&](auto... arguments) { return call(format, arguments...); });
}

int unpack_external(auto call, const char* format, const void* in, auto size, auto* position,
                    void* out, auto count, MPI_Datatype type) {
  return convert(call.name, MPI_COMM_WORLD, format, out, count, type, in, size, position,
                 [&](void* to, auto n, MPI_Datatype t, const void* from, auto length, auto* at) {
                   return call(format, from, length, at, to, n, t);
                 });
}

/// False unless the GPU can do it.
bool reduce_on_gpu(const void* in, void* result, size_t size, kernel::ReduceOp op) {
  Gpus& gpus = plugin().worker().gpus();
  Buffer terms;
  Buffer sums;
  const auto check = [&] {
    std::tie(terms, sums) =
        std::pair{check_buffer(in, size, gpus), check_buffer(result, size, gpus)};
  };
  if (in == MPI_IN_PLACE || error_of(check) || terms.gpu != sums.gpu || !sums.gpu->has_kernels() ||
      (terms.range.begin() < sums.range.end() && sums.range.begin() < terms.range.end()))
    return false;
  kernel::Reduce reduce{{}, {sums.range.data}, {terms.range.data, sums.range.data}, size, 1, 2, op};
  reduce.completion.leaves_gpu = sums.kind() == GPUWIRE_MEMORY_MANAGED;
  await(*sums.gpu, sums.gpu->reduce(reduce));
  return true;
}

template <class Count>
int reduce_local(auto call, const void* in, void* result, Count count, MPI_Datatype type,
                 MPI_Op op) {
  return guarded(call.name, ErrorTarget::comm(MPI_COMM_WORLD), [&] {
    if (!lies_on_gpu({in, count, type}) && !lies_on_gpu({result, count, type}))
      return call(in, result, count, type, op);
    const MPI_Count extent = extent_of(type);
    if (const auto on_gpu = reduce_op_of(op, type);
        on_gpu && reduce_on_gpu(in, result, count * extent, *on_gpu))
      return MPI_SUCCESS;
    const auto step = [&](Stage& stage, MPI_Count first, MPI_Count n) {
      const void* terms = in == MPI_IN_PLACE ? in : advanced(in, first * extent);
      void* results = advanced(result, first * extent);
      stage.add_terms(Use::read, terms, n, type);
      stage.add_terms(Use::update, results, n, type);
      pass_on(call(terms, results, static_cast<Count>(n), type, op));
      return true;
    };
    stage_in_chunks({call.name, StagedCall::local_reduction}, count, std::abs(extent), step);
    return MPI_SUCCESS;
  });
}

}  // namespace
}  // namespace gw::plugin

using namespace gw::plugin;

GW_WRAP_COUNTED(Pack, 7, pack)
GW_WRAP_COUNTED(Unpack, 7, unpack)
GW_WRAP_COUNTED(Pack_external, 7, pack_external)
GW_WRAP_COUNTED(Unpack_external, 7, unpack_external)
GW_WRAP_COUNTED(Reduce_local, 5, reduce_local)
