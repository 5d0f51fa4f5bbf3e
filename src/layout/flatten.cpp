#include <algorithm>
#include <deque>

#include <vector>

#include "layout/datatype.hpp"

namespace gw {
namespace {

bool is_predefined(int combiner) {
  return combiner == MPI_COMBINER_NAMED || combiner == MPI_COMBINER_F90_REAL ||
         combiner == MPI_COMBINER_F90_INTEGER || combiner == MPI_COMBINER_F90_COMPLEX;
}

void free_type(MPI_Datatype* type) { warn_if_mpi_failed(PMPI_Type_free(type), "MPI_Type_free"); }

struct Definition {
  explicit Definition(MPI_Datatype type) {
#if MPI_VERSION >= 4
    GW_MPI(Type_get_envelope_c, type, &integers, &addresses, &counts, &types, &combiner);
#else
    GW_MPI(Type_get_envelope, type, &integers, &addresses, &types, &combiner);
#endif
  }
  WidestCount integers = 0;
  WidestCount addresses = 0;
  WidestCount counts = 0;
  WidestCount types = 0;
  int combiner = 0;
};

/// The arguments that a derived type was made from.
class Contents {
 public:
  Contents(MPI_Datatype type, const Definition& envelope)
      : types(envelope.types),
        integers_(envelope.integers),
        wide_(envelope.addresses + envelope.counts),
        // The large-count constructors give the same numbers as counts, which for arrays are sizes.
        before_wide_{envelope.combiner == MPI_COMBINER_SUBARRAY ? 1
                     : envelope.combiner == MPI_COMBINER_DARRAY ? 3
                                                                : integers_.size()} {
#if MPI_VERSION >= 4
    GW_MPI(Type_get_contents_c, type, envelope.integers, envelope.addresses, envelope.counts,
           envelope.types, integers_.data(), wide_.data(),
           reinterpret_cast<MPI_Count*>(wide_.data() + envelope.addresses), types.data());
    static_assert(sizeof(MPI_Count) == sizeof(MPI_Aint));
#else
    GW_MPI(Type_get_contents, type, envelope.integers, envelope.addresses, envelope.types,
           integers_.data(), wide_.data(), types.data());
#endif
  }
  Contents(const Contents&) = delete;
  Contents& operator=(const Contents&) = delete;
  ~Contents() {
    for (MPI_Datatype& type : types) {
      if (!is_predefined(Definition{type}.combiner)) free_type(&type);
    }
  }

  /// The numbers, in the order of the constructor's parameters.
  int64_t operator[](size_t index) const {
    if (index < before_wide_) return integers_[index];
    if (index - before_wide_ < wide_.size()) return wide_[index - before_wide_];
    return integers_[index - wide_.size()];
  }

  std::vector<MPI_Datatype> types;

 private:
  std::vector<int> integers_;
  std::vector<MPI_Aint> wide_;  ///< Addresses or large counts.
  size_t before_wide_;
};

/// Asks MPI_Pack where each byte comes from, by packing bytes that spell out their own offsets.
/// For the predefined pairs that have padding, and constructors that have no rule here.
Layout observe(MPI_Datatype type, size_t size) {
  MPI_Count low = 0;
  MPI_Count span = 0;
  GW_MPI(Type_get_true_extent_x, type, &low, &span);
  if (span > 1 * static_cast<MPI_Count>(GiB)) {
    throw Error{GPUWIRE_ERR_UNSUPPORTED,
                "a datatype of this constructor may span at most 1 GiB. Use a struct type."};
  }
  MPI_Datatype copy = MPI_DATATYPE_NULL;  // A part of another type need not have been committed.
  GW_MPI(Type_contiguous, 1, type, &copy);
  const OwnedType committed{copy};
  std::vector<uint8_t> spread(span);
  std::vector<uint8_t> packed(size);
  std::vector<uint32_t> offsets(size);
  for (unsigned shift = 0; span >> shift != 0; shift += 8) {
    for (size_t i = 0; i < spread.size(); ++i) spread[i] = static_cast<uint8_t>(i >> shift);
    int position = 0;
    GW_MPI(Pack, pointer_to(address_of(spread.data()) - low), 1, committed.get(), packed.data(),
           static_cast<int>(size), &position, MPI_COMM_SELF);
    for (size_t i = 0; i < size; ++i) offsets[i] |= uint32_t{packed[i]} << shift;
  }
  Layout layout;
  const Layout byte = Layout::bytes(1);
  for (const uint32_t offset : offsets) layout.append(byte, low + offset, 1);
  return layout;
}

/// Builds a layout that is right for at least the first `limit` packed bytes, and spends nothing
/// on the rest.
struct Builder {
  bool full() const { return layout.size() >= limit; }
  void repeat(size_t count, int64_t stride) { layout.repeat(needed(count, layout), stride); }
  void append(const Layout& part, int64_t offset, size_t count) {
    if (!full()) layout.append(part, offset, needed(count, part));
  }
  size_t needed(size_t count, const Layout& part) const {
    return part.size() == 0 ? count : std::min(count, (limit - 1) / part.size() + 1);
  }

  Layout& layout;
  size_t limit;
};

void add_subarray(Builder& built, const Layout& element, const Contents& numbers) {
  const int64_t dimensions = numbers[0];
  const bool last_is_fastest = numbers[1 + 3 * dimensions] == MPI_ORDER_C;
  built.append(element, 0, 1);
  int64_t stride = element.extent();
  for (int64_t step = 0; step < dimensions; ++step) {
    const int64_t axis = last_is_fastest ? dimensions - 1 - step : step;
    built.repeat(numbers[1 + dimensions + axis], stride);
    built.layout.shift(numbers[1 + 2 * dimensions + axis] * stride);
    stride *= numbers[1 + axis];
  }
}

/// Along each axis a process has some whole blocks at equal distances, and perhaps a short one.
void add_darray(Builder& built, const Layout& element, const Contents& numbers) {
  const int64_t dimensions = numbers[2];
  const auto grid = [&](int64_t axis) { return numbers[3 + 3 * dimensions + axis]; };
  const bool last_is_fastest = numbers[3 + 4 * dimensions] == MPI_ORDER_C;
  built.append(element, 0, 1);
  int64_t stride = element.extent();
  for (int64_t step = 0; step < dimensions; ++step) {
    const int64_t axis = last_is_fastest ? dimensions - 1 - step : step;
    const int64_t length = numbers[3 + axis];
    const int64_t distribution = numbers[3 + dimensions + axis];
    const int64_t processes = distribution == MPI_DISTRIBUTE_NONE ? 1 : grid(axis);
    int64_t block = numbers[3 + 2 * dimensions + axis];
    if (block == MPI_DISTRIBUTE_DFLT_DARG || distribution == MPI_DISTRIBUTE_NONE)
      block = distribution == MPI_DISTRIBUTE_CYCLIC ? 1 : (length + processes - 1) / processes;
    int64_t faster = 1;
    for (int64_t later = axis + 1; later < dimensions; ++later) faster *= grid(later);
    const int64_t first = numbers[1] / faster % processes * block;
    const int64_t period = processes * block;
    const int64_t whole = first + block <= length ? (length - first - block) / period + 1 : 0;
    const int64_t last = first + whole * period;

    Layout slice = built.layout;
    slice.set_extent(stride);
    built.repeat(block, stride);
    built.repeat(whole, period * stride);
    built.layout.shift(first * stride);
    if (last < length) built.append(slice, last * stride, length - last);
    stride *= length;
  }
}

/// For the constructors that take one type. False for one that has no rule here.
bool add_derived(Builder& built, int combiner, const Contents& n, const Layout& part) {
  const bool in_elements = combiner == MPI_COMBINER_VECTOR || combiner == MPI_COMBINER_INDEXED ||
                           combiner == MPI_COMBINER_INDEXED_BLOCK;
  const int64_t scale = in_elements ? part.extent() : 1;
  if (combiner == MPI_COMBINER_DUP || combiner == MPI_COMBINER_RESIZED) {
    built.append(part, 0, 1);
  } else if (combiner == MPI_COMBINER_CONTIGUOUS) {
    built.append(part, 0, n[0]);
  } else if (combiner == MPI_COMBINER_VECTOR || combiner == MPI_COMBINER_HVECTOR) {
    built.append(part, 0, n[1]);
    built.repeat(n[0], n[2] * scale);
  } else if (combiner == MPI_COMBINER_INDEXED || combiner == MPI_COMBINER_HINDEXED) {
    for (int64_t i = 0; i < n[0] && !built.full(); ++i)
      built.append(part, n[1 + n[0] + i] * scale, n[1 + i]);
  } else if (combiner == MPI_COMBINER_INDEXED_BLOCK || combiner == MPI_COMBINER_HINDEXED_BLOCK) {
    for (int64_t i = 0; i < n[0] && !built.full(); ++i) built.append(part, n[2 + i] * scale, n[1]);
  } else if (combiner == MPI_COMBINER_SUBARRAY) {
    add_subarray(built, part, n);
  } else if (combiner == MPI_COMBINER_DARRAY) {
    add_darray(built, part, n);
  } else {
    return false;
  }
  return true;
}

/// One type of a definition, while its parts are read.
class Level {
 public:
  Level(MPI_Datatype type, size_t limit) : type_{type}, built_{result.layout, limit} {
    MPI_Count size = 0;
    MPI_Count low = 0;
    GW_MPI(Type_size_x, type, &size);
    GW_MPI(Type_get_extent_x, type, &low, &extent_);
    result.size = size;
    const Definition envelope{type};
    combiner_ = envelope.combiner;
    result.predefined = combiner_ == MPI_COMBINER_NAMED;
    if (is_predefined(combiner_)) result.element = type;
    if (!is_predefined(combiner_)) {
      if (size > 0) contents_.emplace(type, envelope);
    } else if (size == extent_) {
      result.layout.append(Layout::bytes(size), 0, 1);
      result.element_size = result.widest_element = size;
    } else if (size > 0) {
      result.layout.append(observe(type, size), 0, 1);
    }
  }

  /// Empty once the result is ready.
  std::optional<MPI_Datatype> next_part() {
    if (contents_ && next_ < contents_->types.size() && !built_.full())
      return contents_->types[next_];
    result.layout.set_extent(extent_);
    return std::nullopt;
  }

  void add(const Datatype& part) {
    const Contents& n = *contents_;
    result.element_size =
        next_ == 0 || result.element_size == part.element_size ? part.element_size : 0;
    if (part.size > 0) {
      const bool same = !std::exchange(has_element_, true) || result.element == part.element;
      result.element = same ? part.element : MPI_DATATYPE_NULL;
    }
    result.widest_element = std::max(result.widest_element, part.widest_element);
    if (combiner_ != MPI_COMBINER_STRUCT) {
      ++next_;
      if (!add_derived(built_, combiner_, n, part.layout))
        result.layout.append(observe(type_, result.size), 0, 1);
      return;
    }
    do {
      built_.append(part.layout, n[1 + n[0] + next_], n[1 + next_]);
    } while (++next_ < n.types.size() && n.types[next_] == n.types[next_ - 1] && !built_.full());
  }

  Datatype result;

 private:
  MPI_Datatype type_;
  Builder built_;
  MPI_Count extent_ = 0;
  int combiner_ = 0;
  std::optional<Contents> contents_;
  size_t next_ = 0;
  bool has_element_ = false;
};

}  // namespace

Datatype flatten(MPI_Datatype type, size_t limit) {
  std::deque<Level> levels;  // Types may nest more deeply than a thread's stack would allow.
  levels.emplace_back(type, limit);
  for (;;) {
    if (const auto part = levels.back().next_part()) {
      levels.emplace_back(*part, limit);
    } else if (levels.size() > 1) {
      levels[levels.size() - 2].add(levels.back().result);
      levels.pop_back();
    } else {
      return std::move(levels.back().result);
    }
  }
}

MPI_Datatype byte_type_of(const Layout& layout) {
  const auto runs = layout.runs();
  std::vector<int> lengths;
  std::vector<MPI_Aint> offsets;
  for (size_t i = 0; i + 1 < runs.size(); ++i) {
    const size_t size = runs[i + 1].start - runs[i].start;
    for (size_t done = 0; done < size; done += GiB) {
      lengths.push_back(static_cast<int>(std::min(GiB, size - done)));
      offsets.push_back(runs[i].offset + static_cast<MPI_Aint>(done));
    }
  }
  MPI_Datatype type = MPI_DATATYPE_NULL;
  GW_MPI(Type_create_hindexed, static_cast<int>(lengths.size()), lengths.data(), offsets.data(),
         MPI_BYTE, &type);
  for (const kernel::Loop& loop : layout.loops()) {
    const OwnedType inner{type};
    check_mpi(GW_COUNTED(Type_create_hvector)(static_cast<WidestCount>(loop.count), 1, loop.stride,
                                              inner.get(), &type),
              "MPI_Type_create_hvector");
  }
  GW_MPI(Type_create_resized, OwnedType{type}.get(), 0, layout.extent(), &type);
  return type;
}

bool is_predefined_type(MPI_Datatype type) { return is_predefined(Definition{type}.combiner); }

}  // namespace gw
