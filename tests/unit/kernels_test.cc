// The scalar conversions against their definitions, and each vector target against the scalar reference.
#include <hwy/targets.h>

#include <cmath>
#include <random>

#include "afdlink/kernels/cpu/plan.h"
#include "afdlink/kernels/cpu/routed.h"
#include "afdlink/kernels/cpu/rows.h"
#include "afdlink/kernels/reference.h"
#include "support/expect.h"
#include "support/random_rows.h"

namespace afdlink::kernels {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using Bytes = std::vector<std::byte>;

// Checks each finite code of a format, and the floats at and beside the midpoint to the next code.
void check_format(int mantissa_bits, int bias, uint32_t last, uint32_t sign, const auto& encode, const auto& decode) {
  const auto value_of = [&](uint32_t code) {
    const uint32_t exponent = code >> mantissa_bits;
    const uint32_t significand = (code & ((1U << mantissa_bits) - 1)) | (exponent == 0 ? 0 : 1U << mantissa_bits);
    return std::ldexp(significand, std::max<int>(exponent, 1) - bias - mantissa_bits);
  };
  for (uint32_t code = 0; code <= last; ++code) {
    const auto value = static_cast<float>(value_of(code));
    ASSERT_EQ(bits_of(decode(code)), bits_of(value));
    ASSERT_EQ(bits_of(decode(code | sign)), bits_of(-value));
    ASSERT_EQ(encode(-value), code | sign);
    const auto midpoint = static_cast<float>((value_of(code) + value_of(code + 1)) / 2);
    ASSERT_EQ(encode(std::nextafter(midpoint, 0.0F)), code);
    ASSERT_EQ(encode(midpoint), code + code % 2);
    ASSERT_EQ(encode(std::nextafter(midpoint, INFINITY)), code + 1);
  }
}

TEST(Numbers, Bfloat16RoundsToNearestEven) { check_format(7, 127, 0x7f7f, 0x8000, to_bfloat16, from_bfloat16); }
TEST(Numbers, Float16RoundsToNearestEven) { check_format(10, 15, 0x7bff, 0x8000, to_float16, from_float16); }
TEST(Numbers, Fp8RoundsToNearestEven) { check_format(3, 7, 0x7e, 0x80, to_fp8, from_fp8); }

TEST(Numbers, NansAndInfinitiesSurvive) {
  EXPECT_EQ(to_bfloat16(float_of(0xffffffff)), 0x7fc0);
  EXPECT_EQ(to_float16(float_of(0xff800001)), 0x7e00);
  EXPECT_EQ(from_float16(to_float16(-1e9F)), -INFINITY);
  EXPECT_TRUE(std::isnan(from_float16(0x7c01)));
  EXPECT_TRUE(std::isnan(from_fp8(0xff)));
}

class Target : public ::testing::TestWithParam<int64_t> {
 protected:
  Target() { hwy::SetSupportedTargetsForTest(GetParam()); }
  ~Target() override { hwy::SetSupportedTargetsForTest(0); }

  Bytes random_row(Float type, uint64_t hidden) { return test::random_row(random_, type, hidden); }

  void for_random_rows(const std::function<void(Float, uint64_t)>& check) {
    for (const Float type : {Float::kBfloat16, Float::kFloat16, Float::kFloat32}) {
      for (uint64_t hidden = 1; hidden < 300 && !HasFailure(); ++hidden) check(type, hidden);
      for (const uint64_t hidden : {2880, 7168, 8192, 16384, 16385, 40001}) check(type, hidden);
    }
  }

  static void expect_quantised_like_the_reference(Float type, const Bytes& row) {
    const uint64_t hidden = row.size() / size_of(type);
    std::vector<float> values(hidden);
    reference::widen(type, row.data(), values);
    for (const Wire wire : {Wire::kFp8E4m3, Wire::kFp8Ue8m0, Wire::kFp8Fnuz, Wire::kInt8}) {
      const RoutedLayout layout{.hidden = hidden, .dtype = type, .wire = wire};
      std::vector<uint8_t> codes(hidden), expected_codes(hidden);
      Bytes scales(layout.scale_bytes()), expected_scales(scales.size());
      quantise_row(layout, row.data(), codes.data(), scales.data());
      reference::quantise(values, expected_codes.data(), expected_scales.data(), wire);
      EXPECT_EQ(codes, expected_codes) << hidden << " as wire " << static_cast<int>(wire);
      EXPECT_EQ(scales, expected_scales) << hidden << " as wire " << static_cast<int>(wire);
    }
  }

  std::mt19937_64 random_{1};
};
INSTANTIATE_TEST_SUITE_P(On, Target, ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& test) { return hwy::TargetName(test.param); });

TEST_P(Target, QuantisesLikeTheReference) {
  for_random_rows(
      [&](Float type, uint64_t hidden) { expect_quantised_like_the_reference(type, random_row(type, hidden)); });
}

TEST_P(Target, QuantisesEverySixteenBitValueLikeTheReference) {
  for (const Float type : {Float::kBfloat16, Float::kFloat16}) {
    for (const float largest : {448.0F, 1.0F, 300.0F}) {
      expect_quantised_like_the_reference(type, test::every_value_up_to(type, largest));
    }
  }
}

TEST_P(Target, ZerosGetAFiniteScaleAndANanSpoilsOnlyItsGroup) {
  std::vector<float> row(256);
  row[200] = NAN;
  std::vector<uint8_t> codes(256);
  std::array<float, 2> scales{};
  quantise_row({.hidden = 256, .dtype = Float::kFloat32, .wire = Wire::kFp8E4m3},
               reinterpret_cast<const std::byte*>(row.data()), codes.data(),
               reinterpret_cast<std::byte*>(scales.data()));
  EXPECT_THAT(scales, ElementsAre(1e-4F * (1.0F / 448), ::testing::IsNan()));
  EXPECT_THAT(std::vector(codes.begin(), codes.begin() + 128), Each(0));
  EXPECT_THAT(std::vector(codes.begin() + 128, codes.end()), Each(0x7f));
}

TEST_P(Target, SumsLikeTheReference) {
  for_random_rows([&](Float type, uint64_t hidden) {
    std::vector<Bytes> rows(1 + random_() % 11);
    std::vector<Term> terms;
    const float start = hidden % 2 == 0 ? 0.0F : -0.0F;
    std::vector<float> sum(hidden, start);
    for (Bytes& row : rows) {
      row = random_row(type, hidden);
      terms.push_back({row.data(), std::normal_distribution<float>()(random_), row.data()});
      reference::accumulate(type, row.data(), terms.back().weight, sum);
    }
    Bytes result(rows[0].size()), expected(result.size());
    sum_rows(type, start, terms, hidden, result.data());
    reference::narrow(type, sum, expected.data());
    EXPECT_EQ(result, expected) << hidden;
  });
}

TEST_P(Target, StreamsAtAnyAlignment) {
  const Bytes source = random_row(Float::kFloat32, 100);
  for (size_t offset = 0; offset < 70; ++offset) {
    for (const size_t bytes : {0, 1, 63, 64, 200, 400}) {
      Bytes target(500), expected(500);
      stream_row(source.data(), bytes, &target[offset]);
      finish_streaming();
      std::copy_n(source.begin(), bytes, &expected[offset]);
      ASSERT_EQ(target, expected);
    }
  }
}

// A request from one sender to FFN rank 0, whose token t is quantised already, as bytes of value `first + t`.
struct Request {
  static constexpr RoutedLayout kLayout{.hidden = 200, .topk = 2, .wire = Wire::kFp8E4m3};

  Request(int first, const std::vector<Route>& routes)
      : tokens(routes.size() / 2), block(kLayout.request_bytes(tokens)) {
    Bytes x;
    std::vector<float> scales;
    for (uint64_t token = 0; token < tokens; ++token) {
      x.insert(x.end(), 200, static_cast<std::byte>(first + token));
      scales.insert(scales.end(), 2, static_cast<float>(first + token));
    }
    pack(kLayout, routes.data(), std::vector<uint64_t>(tokens, 1), x.data(),
         reinterpret_cast<const std::byte*>(scales.data()), block.data());
  }

  bool read(PlanStorage& routes, int sender) const { return routes.read(sender, block.data(), tokens, 0).has_value(); }

  uint64_t tokens;
  Bytes block;
};

TEST(Permute, OrdersByExpertThenSenderThenTokenAndPadsWithValidRows) {
  Request first(10, {{0, 2}, {0, 0}, {1, 0}, {}, {0, 0}, {1, 1}});
  Request second(20, {{0, 0}, {}});
  PlanStorage routes(Request::kLayout, 2, 4, 3);
  ASSERT_TRUE(second.read(routes, 1) && first.read(routes, 0));
  afdlink_plan& plan = routes.plan;
  std::array<afdlink_source, 6> sources{};
  plan.sources = sources.data();
  allocate_rows(plan, {.align = 2});
  EXPECT_THAT(std::vector(plan.counts, plan.counts + 3), ElementsAre(3, 0, 1));
  EXPECT_THAT(std::vector(plan.offsets, plan.offsets + 3), ElementsAre(0, 4, 4));
  ASSERT_EQ(plan.rows, 6);

  Bytes tokens(plan.rows * 200, std::byte{0xff});
  std::vector<float> scales(plan.rows * 2, NAN);
  permute(Request::kLayout, plan, {.align = 2}, {tokens.data(), reinterpret_cast<std::byte*>(scales.data())});
  EXPECT_THAT(scales, ElementsAre(10, 10, 12, 12, 20, 20, 1, 1, 10, 10, 1, 1));
  Bytes expected;
  for (const int value : {10, 12, 20, 0, 10, 0}) expected.insert(expected.end(), 200, static_cast<std::byte>(value));
  EXPECT_EQ(tokens, expected);
}

TEST(Permute, RefusesAnExpertThatTheRankDoesNotHaveAndOneThatATokenHasTwice) {
  PlanStorage routes(Request::kLayout, 1, 4, 3);
  EXPECT_FALSE(Request(0, {{0, 3}, {}}).read(routes, 0));
  EXPECT_FALSE(Request(0, {{0, 1}, {0, 1}}).read(routes, 0));
}

}  // namespace
}  // namespace afdlink::kernels
