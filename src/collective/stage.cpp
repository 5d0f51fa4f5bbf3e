#include "collective/stage.hpp"

#include <climits>

#include "memory/staging.hpp"

namespace gw {

Buffer Stage::checked(const Typed& typed) const {
  if (session_ == nullptr) refuse_without_init();
  Buffer buffer = check_typed_buffer(typed, session_->worker.gpus());
  if (buffer.range.size > 0 && buffer.gpu == nullptr) {
    throw Error{GPUWIRE_ERR_ARGUMENT,
                "one buffer argument mixes GPU and host memory. Keep its blocks in one of them."};
  }
  return buffer;
}

std::byte* Stage::allocate(size_t size) {
  BounceBuffer& bounce = bounce_buffers_.emplace_back(size);
  bounce.note_written(size);
  return bounce.data();
}

void Stage::download_if_read(const Mirror& mirror) const {
  if (mirror.use == Use::write) return;
  const TraceRange trace{"staging: to the host"};
  download(mirror.on_gpu, mirror.on_host, session_->worker.runtime->pools,
           session_->worker.settings);
}

void Stage::upload_results() const {
  for (const auto& [use, on_gpu, on_host] : mirrors_) {
    if (use == Use::read) continue;
    const TraceRange trace{"staging: to the GPU"};
    upload(on_gpu, on_host, session_->worker.runtime->pools, session_->worker.settings);
  }
}

void Stage::mirror(Use use, const Buffer& buffer, const Buffer& on_host) {
  download_if_read(mirrors_.emplace_back(Mirror{use, buffer, on_host}));
  bytes_ += buffer.range.size;
}

std::byte* Stage::pack(Use use, const std::vector<Part>& parts, size_t size) {
  std::byte* copy = allocate(size);
  for (auto next = parts.begin(); next != parts.end();) {
    Part part = *next++;
    Range& range = part.buffer.range;
    // Parts that follow each other on both sides move together.
    while (next != parts.end() && !part.buffer.layout && !next->buffer.layout &&
           next->buffer.allocation.id == part.buffer.allocation.id &&
           next->buffer.range.begin() == range.end() && next->offset == part.offset + range.size)
      range.size += next++->buffer.range.size;
    mirror(use, part.buffer, {{copy + part.offset, range.size}, {}});
  }
  return copy;
}

MPI_Datatype Stage::keep(const SharedType& type) {
  arguments_.push_back(type);
  return type->get();
}

template <class T>
const T* Stage::keep(std::vector<T> values) {
  const auto kept = std::make_shared<std::vector<T>>(std::move(values));
  arguments_.push_back(kept);
  return kept->data();
}

CountArray Stage::keep(const std::vector<MPI_Aint>& places, bool wide) {
  if (wide) return keep(places);
  return keep(std::vector<int>(places.begin(), places.end()));
}

MPI_Datatype Stage::packed(MPI_Datatype type) {
  return datatype_of(type)->layout.contiguous_at(2) == 0 ? type : keep(packed_type(type));
}

void* Stage::copy(Use use, const void* data, MPI_Count count, MPI_Datatype& type) {
  const Buffer buffer = checked({data, count, type});
  type = packed(type);
  return pack(use, {{buffer, 0}}, buffer.range.size);
}

void* Stage::copy_terms(Use use, const Typed& typed) {
  const Buffer buffer = checked(typed);
  const auto [low, high] = buffer.layout ? buffer.layout->bounds(typed.count)
                                         : std::pair<int64_t, int64_t>{0, buffer.range.size};
  const uintptr_t first = round_down(buffer.range.begin() + low, 16);  // It keeps its alignment.
  const uintptr_t shift = address_of(allocate(buffer.range.begin() + high - first)) - first;
  mirror(use, buffer, {buffer.range.part(shift, buffer.range.size), {}, nullptr, buffer.layout});
  return pointer_to(address_of(typed.origin) + shift);
}

void* Stage::copy_v(Use use, const void* data, int parts, CountArray counts, CountArray& places,
                    MPI_Datatype& type) {
  void* const same = pointer_to(address_of(data));
  if (data == MPI_IN_PLACE || !counts.given() || !places.given() || is_null_type(type)) return same;
  const auto block = [&](int i) {
    return Typed{pointer_to(address_of(data) + places[i] * extent_of(type)), counts[i], type};
  };
  // The blocks lie in one array, so the first that has elements speaks for all.
  int first = 0;
  while (first < parts && counts[first] <= 0) ++first;
  if (first == parts || !lies_on_gpu(block(first))) return same;

  std::vector<int> order;
  for (int i = first; i < parts; ++i) {
    if (counts[i] > 0) order.push_back(i);
  }
  std::sort(order.begin(), order.end(), [&](int i, int j) { return places[i] < places[j]; });
  // Only the gaps go: no displacement grows beyond its type, and blocks that overlap still do.
  const MPI_Count lowest = std::min<MPI_Count>(places[order[0]], 0);
  const MPI_Count element = bytes_in(type);
  MPI_Count end = lowest;
  MPI_Count gaps = 0;
  std::vector<MPI_Aint> moved(parts, lowest);
  std::vector<Part> blocks;
  for (const int i : order) {
    gaps += std::max<MPI_Count>(places[i] - end, 0);
    end = std::max(end, places[i] + counts[i]);
    moved[i] = places[i] - gaps;
    blocks.push_back({checked(block(i)), static_cast<size_t>((moved[i] - lowest) * element)});
  }
  places = keep(moved, places.wide());
  type = packed(type);
  const std::byte* copy = pack(use, blocks, (end - gaps - lowest) * element);
  return pointer_to(address_of(copy) - lowest * element);
}

void* Stage::copy_w(Use use, const void* data, int parts, CountArray counts, CountArray& places,
                    const MPI_Datatype*& types) {
  void* const same = pointer_to(address_of(data));
  if (data == MPI_IN_PLACE || !counts.given() || !places.given() || types == nullptr) return same;
  const auto block = [&](int i) {
    return Typed{pointer_to(address_of(data) + places[i]), counts[i], types[i]};
  };
  bool gpu = false;
  for (int i = 0; i < parts && !gpu; ++i) gpu = lies_on_gpu(block(i));
  if (!gpu) return same;

  std::vector<MPI_Aint> moved(parts);
  std::vector<MPI_Datatype> packed_types(types, types + parts);
  std::vector<Part> blocks;
  MPI_Aint size = 0;
  for (int i = 0; i < parts; ++i) {
    if (counts[i] <= 0) continue;
    blocks.push_back({checked(block(i)), static_cast<size_t>(size)});
    packed_types[i] = packed(types[i]);
    if (places.wide() || size <= INT_MAX) {
      moved[i] = size;
    } else {
      packed_types[i] = keep(displaced_type(size, packed_types[i]));
    }
    size += static_cast<MPI_Aint>(blocks.back().buffer.range.size);
  }
  places = keep(moved, places.wide());
  types = keep(std::move(packed_types));
  return pack(use, blocks, size);
}

void Stage::restart() const {
  for (const Mirror& each : mirrors_) {
    each.on_gpu.await_blocking_copies();
    download_if_read(each);
  }
}

void Stage::finish_round() const {
  upload_results();
  report_staged(session_->worker, call_, bytes_);
}

void Stage::flush() {
  upload_results();
  mirrors_.clear();
  arguments_.clear();
  bounce_buffers_.clear();
}

void Stage::finish() {
  flush();
  if (!empty()) report_staged(session_->worker, call_, bytes_);
}

}  // namespace gw
