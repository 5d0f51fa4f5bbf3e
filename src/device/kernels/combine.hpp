// How two elements combine. Compiles for host and GPU.
#pragma once

#include <cstring>

#include "device/kernels/copy.hpp"

namespace gw::kernel {

enum class Operator : uint8_t { sum, prod, min, max, land, lor, lxor, band, bor, bxor };

template <class T>
struct Complex {
  T re;
  T im;
};

template <Operator op, class T>
GW_DEVICE Complex<T> combine(Complex<T> a, Complex<T> b) {
  if (op == Operator::sum) return {a.re + b.re, a.im + b.im};
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

template <Operator op, class T>
GW_DEVICE T combine(T a, T b) {
  if constexpr (op == Operator::sum) return static_cast<T>(a + b);
  if constexpr (op == Operator::prod) return static_cast<T>(1U * a * b);  // Never as signed int.
  if constexpr (op == Operator::min) return b < a ? b : a;
  if constexpr (op == Operator::max) return a < b ? b : a;
  if constexpr (op == Operator::land) return a != 0 && b != 0;
  if constexpr (op == Operator::lor) return a != 0 || b != 0;
  if constexpr (op == Operator::lxor) return (a != 0) != (b != 0);
  if constexpr (op == Operator::band) return a & b;
  if constexpr (op == Operator::bor) return a | b;
  if constexpr (op == Operator::bxor) return a ^ b;
}

template <class Value, class Index>
struct Located {
  Value value;
  Index index;
};

/// Among equal values the lower index wins.
template <Operator op, class Value, class Index>
GW_DEVICE Located<Value, Index> combine(Located<Value, Index> a, Located<Value, Index> b) {
  const bool better = op == Operator::min ? b.value < a.value : a.value < b.value;
  return better || (b.value == a.value && b.index < a.index) ? b : a;
}

/// Fortran's. Compilers differ in the bits of "true", so a result is one of the operands, or 0.
struct Logical {
  uint32_t bits;
};

template <Operator op>
GW_DEVICE Logical combine(Logical a, Logical b) {
  if (op == Operator::land) return a.bits != 0 ? b : a;
  if (op == Operator::lxor && a.bits != 0 && b.bits != 0) return {0};
  return a.bits != 0 ? a : b;
}

template <class To, class From>
GW_DEVICE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

/// IEEE's binary16, or with `kBrain` the upper half of a float.
template <bool kBrain>
struct Float16 {
  uint16_t bits;

  GW_DEVICE float widened() const {
    if (kBrain) return same_bits<float>(uint32_t{bits} << 16);
    const uint32_t rest = (bits & 0x7fffU) << 13;
    const uint32_t magnitude = (bits & 0x7c00) == 0x7c00
                                   ? rest | 0x7f800000
                                   : same_bits<uint32_t>(same_bits<float>(rest) * 0x1p112F);
    return same_bits<float>((bits & 0x8000U) << 16 | magnitude);
  }

  /// To the nearest, and from a tie to the even one.
  static GW_DEVICE Float16 rounded(float value) {
    const auto whole = same_bits<uint32_t>(value);
    const uint32_t magnitude = whole & 0x7fffffff;
    uint32_t rest = 0;
    if (magnitude > 0x7f800000) {
      rest = 0x7fff;
    } else if (kBrain) {
      rest = (magnitude + 0x7fff + (magnitude >> 16 & 1)) >> 16;
    } else if (magnitude >= 0x477ff000) {
      rest = 0x7c00;
    } else if (magnitude >= 0x38800000) {
      rest = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    } else {  // Subnormal. The sum has the same unit in its last place.
      rest = same_bits<uint32_t>(same_bits<float>(magnitude) + 0.5F) - 0x3f000000;
    }
    return {static_cast<uint16_t>((whole >> 16 & 0x8000) | rest)};
  }
};

template <Operator op, bool kBrain>
GW_DEVICE Float16<kBrain> combine(Float16<kBrain> a, Float16<kBrain> b) {
  return Float16<kBrain>::rounded(combine<op>(a.widened(), b.widened()));
}

}  // namespace gw::kernel
