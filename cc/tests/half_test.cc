#include "cc/core/half.h"

#include <numeric>

#include "cc/tests/reference.h"

namespace embag {
namespace {

template <typename Half>
constexpr int kFractionBits = std::is_same_v<Half, Float16> ? 10 : 7;

template <typename Half>
void CheckEveryValue() {
  for (uint32_t bits = 0; bits < 1 << 16; ++bits) {
    const Half half = static_cast<Half>(bits), next = static_cast<Half>(bits + 1);
    const float value = reference::DecodeHalf(bits, kFractionBits<Half>);
    if (std::isnan(value)) {
      CHECK(std::isnan(Widen(half)) && std::isnan(Widen(Narrow<Half>(Widen(half)))), bits);
      continue;
    }
    CHECK(Widen(half) == value && std::signbit(Widen(half)) == (bits >> 15), bits);
    CHECK(Narrow<Half>(value) == half, bits);
    CHECK(NarrowStochastically<Half>(value, bits, 0) == half, bits);
    if (std::isinf(value)) continue;
    // Past the largest value, rounding goes on as if the exponent had room.
    auto gap = reference::DecodeHalf(bits + 1, kFractionBits<Half>) - value;
    if (std::isinf(gap)) gap = value - reference::DecodeHalf(bits - 1, kFractionBits<Half>);
    const float tie = value + gap / 2;
    CHECK(Narrow<Half>(tie) == (bits % 2 ? next : half), bits);
    CHECK(Narrow<Half>(std::nextafter(tie, value)) == half, bits);
    CHECK(Narrow<Half>(std::nextafter(tie, tie * INFINITY)) == next, bits);
  }
  CHECK(std::isnan(Widen(Narrow<Half>(BitCast<float>(0x7f800001)))));
  CHECK(std::isnan(Widen(Narrow<Half>(BitCast<float>(0xffffffff)))));
}

TEST(EveryHalfWidensExactlyAndRoundsToTheNearestEven) {
  CheckEveryValue<Float16>();
  CheckEveryValue<Bfloat16>();
}

// The kernels widen with instructions of their own.
TEST(TheKernelsReadEveryHalf) {
  for (const Storage storage : {Storage::kFloat16, Storage::kBfloat16}) {
    std::vector<uint16_t> all(1 << 16);
    std::iota(all.begin(), all.end(), 0);
    Case<float> test(0);
    test.batch.tables.push_back(MakeTable(1, all.size(), storage));
    test.batch.tables[0].data = all.data();
    test.AddFeature(0, {{0}, {0, 1}});
    CHECK(!test.Forward());
    for (const uint16_t bits : all) {
      const float got = test.outputs[0].values[bits];
      const float value = reference::DecodeHalf(bits, storage == Storage::kFloat16 ? 10 : 7);
      CHECK(got == value || (std::isnan(got) && std::isnan(value)), bits);
    }
  }
}

template <typename Half>
void CheckUnbiased() {
  constexpr int kDraws = 40000;
  const float gap = std::ldexp(1.0f, -kFractionBits<Half>);
  for (const float sign : {1.0f, -1.0f}) {
    for (const float share : {0.0625f, 0.5f, 0.75f}) {
      int away = 0;
      for (int draw = 0; draw < kDraws; ++draw) {
        const uint32_t key = RowKey(5, draw / 400, draw / 20 % 20);
        const float got =
            Widen(NarrowStochastically<Half>(sign * (1 + share * gap), key, draw % 20));
        CHECK(got == sign || got == sign * (1 + gap), got);
        away += got != sign;
      }
      // Four standard deviations.
      CHECK(std::abs(away - share * kDraws) < 2 * std::sqrt(kDraws), away, " at ", share);
    }
  }
}

TEST(StochasticRoundingIsUnbiased) {
  CheckUnbiased<Float16>();
  CheckUnbiased<Bfloat16>();
}

}  // namespace
}  // namespace embag
