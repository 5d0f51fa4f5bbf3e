#include "collective/reduce_op.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <unordered_map>

#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

namespace gw {
namespace {

using kernel::DataType;
using kernel::Operator;

enum Family : uint8_t { kArithmetic = 1, kOrder = 2, kLogic = 4, kBits = 8, kLocation = 16 };

struct Element {
  DataType data_type;
  int families;
};

std::unordered_map<MPI_Datatype, Element> known_elements() {
  std::unordered_map<MPI_Datatype, Element> known;
  // The types from `first` to `last` double in size, from `least` bytes.
  const auto add = [&](DataType first, DataType last, unsigned least, int families,
                       std::initializer_list<MPI_Datatype> types) {
    for (MPI_Datatype type : types) {
      int size = 0;  // An MPI built without Fortran has its types null, or empty.
      if (type != MPI_DATATYPE_NULL) GW_MPI(Type_size, type, &size);
      const auto data_type =
          static_cast<DataType>(static_cast<int>(first) + std::countr_zero(size / least));
      if (std::has_single_bit(size / least) && data_type <= last)
        known[type] = {data_type, families};
    }
  };
  constexpr int kAll = kArithmetic | kOrder | kLogic | kBits;
  add(DataType::u8, DataType::u64, 1, kAll,
      {MPI_UNSIGNED_CHAR, MPI_UNSIGNED_SHORT, MPI_UNSIGNED, MPI_UNSIGNED_LONG,
       MPI_UNSIGNED_LONG_LONG, MPI_UINT8_T, MPI_UINT16_T, MPI_UINT32_T, MPI_UINT64_T});
  add(DataType::i8, DataType::i64, 1, kAll,
      {MPI_SIGNED_CHAR, MPI_SHORT, MPI_INT, MPI_LONG, MPI_LONG_LONG, MPI_INT8_T, MPI_INT16_T,
       MPI_INT32_T, MPI_INT64_T});
  add(DataType::i8, DataType::i64, 1, kAll & ~kLogic,
      {MPI_AINT, MPI_OFFSET, MPI_COUNT, MPI_INTEGER});
  // The standard has no arithmetic on MPI_CHAR, but the MPIs allow it and benchmarks use it.
  add(std::is_signed_v<char> ? DataType::i8 : DataType::u8, DataType::i8, 1, kAll, {MPI_CHAR});
  add(DataType::u8, DataType::u64, 1, kBits, {MPI_BYTE});
  add(DataType::u8, DataType::u64, 1, kLogic, {MPI_C_BOOL, MPI_CXX_BOOL});
  add(DataType::f32, DataType::f64, 4, kArithmetic | kOrder,
      {MPI_FLOAT, MPI_DOUBLE, MPI_REAL, MPI_DOUBLE_PRECISION});
  add(DataType::c32, DataType::c64, 8, kArithmetic,
      {MPI_C_FLOAT_COMPLEX, MPI_C_DOUBLE_COMPLEX, MPI_CXX_FLOAT_COMPLEX, MPI_CXX_DOUBLE_COMPLEX,
       MPI_COMPLEX, MPI_DOUBLE_COMPLEX});
#if defined(MPI_INTEGER8) && defined(MPI_COMPLEX16)  // The sized types are optional.
  add(DataType::i8, DataType::i64, 1, kAll & ~kLogic,
      {MPI_INTEGER1, MPI_INTEGER2, MPI_INTEGER4, MPI_INTEGER8});
  add(DataType::f32, DataType::f64, 4, kArithmetic | kOrder, {MPI_REAL4, MPI_REAL8});
  add(DataType::c32, DataType::c64, 8, kArithmetic, {MPI_COMPLEX8, MPI_COMPLEX16});
#endif
  const auto add_one = [&](DataType data_type, unsigned size, int families, MPI_Datatype type) {
    add(data_type, data_type, size, families, {type});
  };
  add_one(DataType::logical, 4, kLogic, MPI_LOGICAL);
  add_one(DataType::i32_i32, 8, kLocation, MPI_2INT);
  add_one(DataType::i32_i32, 8, kLocation, MPI_2INTEGER);
  add_one(DataType::f32_i32, 8, kLocation, MPI_FLOAT_INT);
  add_one(DataType::f32_f32, 8, kLocation, MPI_2REAL);
  add_one(DataType::f64_f64, 16, kLocation, MPI_2DOUBLE_PRECISION);
  add_one(DataType::i16_i32, 6, kLocation, MPI_SHORT_INT);
  add_one(DataType::i64_i32, 12, kLocation, MPI_LONG_INT);
  add_one(DataType::f64_i32, 12, kLocation, MPI_DOUBLE_INT);
#ifdef MPIX_C_FLOAT16
  add_one(DataType::f16, 2, kArithmetic | kOrder, MPIX_C_FLOAT16);
#endif
#ifdef MPIX_SHORT_FLOAT
  add_one(DataType::f16, 2, kArithmetic | kOrder, MPIX_SHORT_FLOAT);
#endif
#ifdef MPI_REAL2
  add_one(DataType::f16, 2, kArithmetic | kOrder, MPI_REAL2);
#endif
#ifdef MPIX_BFLOAT16
  add_one(DataType::bf16, 2, kArithmetic | kOrder, MPIX_BFLOAT16);
#endif
  return known;
}

}  // namespace

std::optional<kernel::ReduceOp> reduce_op_of(MPI_Op op, MPI_Datatype type) {
  static const auto elements = known_elements();
  struct Known {
    MPI_Op op;
    Family family;
    Operator on_gpu;
  };
  static const std::array<Known, 12> operators{{{MPI_SUM, kArithmetic, Operator::sum},
                                                {MPI_PROD, kArithmetic, Operator::prod},
                                                {MPI_MIN, kOrder, Operator::min},
                                                {MPI_MAX, kOrder, Operator::max},
                                                {MPI_LAND, kLogic, Operator::land},
                                                {MPI_LOR, kLogic, Operator::lor},
                                                {MPI_LXOR, kLogic, Operator::lxor},
                                                {MPI_BAND, kBits, Operator::band},
                                                {MPI_BOR, kBits, Operator::bor},
                                                {MPI_BXOR, kBits, Operator::bxor},
                                                {MPI_MINLOC, kLocation, Operator::min},
                                                {MPI_MAXLOC, kLocation, Operator::max}}};
  const auto element = elements.find(type);
  const auto* found = std::find_if(operators.begin(), operators.end(),
                                   [&](const auto& known) { return known.op == op; });
  if (element == elements.end() || found == operators.end() ||
      (element->second.families & found->family) == 0) {
    return std::nullopt;
  }
  DataType data_type = element->second.data_type;
  if (found->family != kOrder && data_type >= DataType::i8 && data_type <= DataType::i64)
    data_type = static_cast<DataType>(static_cast<int>(data_type) - static_cast<int>(DataType::i8));
  return kernel::ReduceOp{data_type, found->on_gpu};
}

}  // namespace gw
