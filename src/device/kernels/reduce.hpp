// The kernel that combines several arrays, element by element. Compiles for host and GPU.
#pragma once

#include <cstring>
#include <type_traits>

#include "device/kernels/combine.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not available in device code.
namespace gw::kernel {

inline constexpr unsigned kMostSources = 8;

/// Signed integers differ from unsigned ones only for min and max. The last seven are MPI's pairs
/// of a value and its index, whose min and max are MPI_MINLOC and MPI_MAXLOC.
// clang-format off
enum class DataType : uint8_t {
  u8, u16, u32, u64, i8, i16, i32, i64, f16, f32, f64, c32, c64, bf16, logical,
  i32_i32, f32_i32, f32_f32, f64_f64, i16_i32, i64_i32, f64_i32
};
// clang-format on

struct ReduceOp {
  DataType data_type;
  Operator op;
};

/// True if an element has bytes that are no part of it. A reduction leaves them as they are.
GW_DEVICE bool is_padded(DataType type) { return type >= DataType::i16_i32; }

/// The sources are combined from first to last, and every target gets the result. A target may
/// be a source. With one source, this copies.
struct Reduce {
  CompletionFlag completion;  ///< Its flag may be null.
  std::byte* to[kMostSources];
  const std::byte* from[kMostSources];
  uint64_t size;
  uint32_t targets;
  uint32_t sources;
  ReduceOp reduce_op;
};

inline uint32_t blocks_for(const Reduce& reduce) {
  constexpr uint64_t kMostBlocks = 2048;
  const uint64_t blocks = (reduce.size - 1) / (kThreads * sizeof(Wide)) + 1;
  return static_cast<uint32_t>(blocks < kMostBlocks ? blocks : kMostBlocks);
}

/// Sixteen bytes of each source.
struct Column {
  Wide rows[kMostSources];
  unsigned count;
};

template <class T, Operator op>
GW_DEVICE Wide fold(const Column& column) {
  constexpr unsigned kElements = sizeof(Wide) / sizeof(T);
  T result[kElements];
  memcpy(result, &column.rows[0], sizeof(Wide));
  GW_UNROLL
  for (unsigned row = 1; row < kMostSources; ++row) {
    if (row >= column.count) break;
    T next[kElements];
    memcpy(next, &column.rows[row], sizeof(Wide));
    GW_UNROLL
    for (unsigned i = 0; i < kElements; ++i) result[i] = combine<op>(result[i], next[i]);
  }
  Wide folded;
  memcpy(&folded, result, sizeof(Wide));
  return folded;
}

/// `op` must be one of those listed.
template <class T, Operator first, Operator... rest>
GW_DEVICE Wide fold_by(Operator op, const Column& column) {
  if constexpr (sizeof...(rest) > 0) {
    if (op != first) return fold_by<T, rest...>(op, column);
  }
  return fold<T, first>(column);
}

template <class T>
GW_DEVICE Wide fold_as(Operator op, const Column& column) {
  using O = Operator;
  if constexpr (std::is_class_v<T>) {
    return fold_by<T, O::sum, O::prod>(op, column);
  } else if constexpr (std::is_floating_point_v<T>) {
    return fold_by<T, O::sum, O::prod, O::min, O::max>(op, column);
  } else if constexpr (std::is_signed_v<T>) {
    return fold_by<T, O::min, O::max>(op, column);
  } else {
    return fold_by<T, O::sum, O::prod, O::min, O::max, O::land, O::lor, O::lxor>(op, column);
  }
}

template <class Value, class Index>
GW_DEVICE Wide fold_pairs(Operator op, const Column& column) {
  return fold_by<Located<Value, Index>, Operator::min, Operator::max>(op, column);
}

template <bool kBrain>
GW_DEVICE Wide fold_halves(Operator op, const Column& column) {
  using O = Operator;
  return fold_by<Float16<kBrain>, O::sum, O::prod, O::min, O::max>(op, column);
}

GW_DEVICE Wide fold(ReduceOp reduce_op, const Column& column) {
  if (column.count == 1) return column.rows[0];
  const Operator op = reduce_op.op;
  if (op >= Operator::band)
    return fold_by<uint64_t, Operator::band, Operator::bor, Operator::bxor>(op, column);
  // clang-format off
  switch (reduce_op.data_type) {
    case DataType::u8:  return fold_as<uint8_t>(op, column);
    case DataType::u16: return fold_as<uint16_t>(op, column);
    case DataType::u32: return fold_as<uint32_t>(op, column);
    case DataType::u64: return fold_as<uint64_t>(op, column);
    case DataType::i8:  return fold_as<int8_t>(op, column);
    case DataType::i16: return fold_as<int16_t>(op, column);
    case DataType::i32: return fold_as<int32_t>(op, column);
    case DataType::i64: return fold_as<int64_t>(op, column);
    case DataType::f32: return fold_as<float>(op, column);
    case DataType::f64: return fold_as<double>(op, column);
    case DataType::c32: return fold_as<Complex<float>>(op, column);
    case DataType::c64: return fold_as<Complex<double>>(op, column);
    case DataType::f16:  return fold_halves<false>(op, column);
    case DataType::bf16: return fold_halves<true>(op, column);
    case DataType::i32_i32: return fold_pairs<int32_t, int32_t>(op, column);
    case DataType::f32_i32: return fold_pairs<float, int32_t>(op, column);
    case DataType::f32_f32: return fold_pairs<float, float>(op, column);
    case DataType::f64_f64: return fold_pairs<double, double>(op, column);
    case DataType::i16_i32: return fold_pairs<int16_t, int32_t>(op, column);
    case DataType::i64_i32: return fold_pairs<int64_t, int32_t>(op, column);
    case DataType::f64_i32: return fold_pairs<double, int32_t>(op, column);
    default: return fold_by<Logical, Operator::land, Operator::lor, Operator::lxor>(op, column);
  }
  // clang-format on
}

template <class Unit>
GW_DEVICE Wide load_as(const std::byte* from, unsigned size) {
  Unit units[sizeof(Wide) / sizeof(Unit)]{};
  GW_UNROLL
  for (unsigned i = 0; i < sizeof(Wide) / sizeof(Unit); ++i) {
    if (i * sizeof(Unit) < size) units[i] = reinterpret_cast<const Unit*>(from)[i];
  }
  Wide value;
  memcpy(&value, units, sizeof value);
  return value;
}

template <class Unit>
GW_DEVICE void store_as(std::byte* to, unsigned size, const Wide& value) {
  Unit units[sizeof(Wide) / sizeof(Unit)];
  memcpy(units, &value, sizeof value);
  GW_UNROLL
  for (unsigned i = 0; i < sizeof(Wide) / sizeof(Unit); ++i) {
    if (i * sizeof(Unit) < size) reinterpret_cast<Unit*>(to)[i] = units[i];
  }
}

GW_DEVICE void store_without_padding(std::byte* to, unsigned size, const Wide& value,
                                     DataType type) {
  const unsigned kept = type == DataType::i16_i32 ? 0xf3f3 : 0x0fff;  // A bit for each byte.
  std::byte bytes[sizeof(Wide)];
  memcpy(bytes, &value, sizeof value);
  GW_UNROLL
  for (unsigned i = 0; i < sizeof(Wide); ++i) {
    if (i < size && (kept >> i & 1) != 0) to[i] = bytes[i];
  }
}

template <class Unit>
GW_DEVICE Column load_column(const Reduce& reduce, uint64_t offset, unsigned size) {
  Column column{{}, reduce.sources};
  GW_UNROLL
  for (unsigned row = 0; row < kMostSources; ++row) {
    if (row < column.count) column.rows[row] = load_as<Unit>(reduce.from[row] + offset, size);
  }
  return column;
}

GW_DEVICE void work(const Reduce& reduce, Thread thread, unsigned blocks) {
  uintptr_t addresses = 0;
  GW_UNROLL
  for (unsigned i = 0; i < kMostSources; ++i)
    addresses |=
        reinterpret_cast<uintptr_t>(reduce.from[i]) | reinterpret_cast<uintptr_t>(reduce.to[i]);
  for (uint64_t offset = (uint64_t{thread.block} * thread.count + thread.index) * sizeof(Wide);
       offset < reduce.size; offset += uint64_t{blocks} * thread.count * sizeof(Wide)) {
    const uint64_t left = reduce.size - offset;
    const auto size = static_cast<unsigned>(left < sizeof(Wide) ? left : sizeof(Wide));
    const uintptr_t skew = addresses | size;
    const Wide result =
        fold(reduce.reduce_op, skew % 16 == 0  ? load_column<Wide>(reduce, offset, sizeof(Wide))
                               : skew % 4 == 0 ? load_column<uint32_t>(reduce, offset, size)
                                               : load_column<uint8_t>(reduce, offset, size));
    for (unsigned i = 0; i < reduce.targets; ++i) {
      if (is_padded(reduce.reduce_op.data_type)) {
        store_without_padding(reduce.to[i] + offset, size, result, reduce.reduce_op.data_type);
      } else if (skew % 16 == 0) {
        store_as<Wide>(reduce.to[i] + offset, size, result);
      } else if (skew % 4 == 0) {
        store_as<uint32_t>(reduce.to[i] + offset, size, result);
      } else {
        store_as<uint8_t>(reduce.to[i] + offset, size, result);
      }
    }
  }
}

}  // namespace gw::kernel
// NOLINTEND(modernize-avoid-c-arrays)
