// The arithmetic on 16-bit floats, which the kernels do by hand.
#include "device/kernels/combine.hpp"

#include <gtest/gtest.h>

#include <cmath>

namespace gw::kernel {
namespace {

template <bool kBrain>
void check_every_value(int mantissa_bits, int least_exponent) {
  using Half = Float16<kBrain>;
  const int infinity = 0x7fff >> mantissa_bits << mantissa_bits;
  const auto value_of = [&](int bits) {
    const int exponent = bits >> mantissa_bits;
    const int mantissa =
        (bits & ((1 << mantissa_bits) - 1)) + (exponent > 0 ? 1 << mantissa_bits : 0);
    return std::ldexp(static_cast<double>(mantissa), std::max(exponent, 1) - 1 + least_exponent);
  };
  for (int bits = 0; bits < infinity; ++bits) {
    const auto value = static_cast<float>(value_of(bits));
    const auto tie = static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2);
    ASSERT_EQ(Half{static_cast<uint16_t>(bits | 0x8000)}.widened(), -value);
    ASSERT_EQ(Half::rounded(-value).bits, bits | 0x8000);
    ASSERT_EQ(Half::rounded(std::nextafter(tie, 0.0F)).bits, bits);
    ASSERT_EQ(Half::rounded(tie).bits, bits + bits % 2);
    ASSERT_EQ(Half::rounded(std::nextafter(tie, INFINITY)).bits, bits + 1);
  }
  EXPECT_EQ(Half::rounded(INFINITY).widened(), INFINITY);
  EXPECT_TRUE(std::isnan(Half::rounded(NAN).widened()));
  EXPECT_EQ(combine<Operator::sum>(Half::rounded(1.5F), Half::rounded(-4)).widened(), -2.5F);
}

TEST(Float16, HalvesRoundToTheNearestEven) { check_every_value<false>(10, -24); }
TEST(Float16, SoDoesBfloat16) { check_every_value<true>(7, -133); }

}  // namespace
}  // namespace gw::kernel
