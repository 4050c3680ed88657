// Vectors, and how each storage type loads into them. Only for kernels.cc.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "cc/core/half.h"
#include "cc/core/types.h"

namespace embag {
namespace {

#if defined(EMBAG_VECTOR_BYTES)  // lets tests run the widest code on any processor
constexpr int kVectorBytes = EMBAG_VECTOR_BYTES;
#elif defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <typename T, int kLanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kLanes)));
};
template <typename T, int kLanes>
using Vector = typename VectorOf<T, kLanes>::Type;

template <typename V>
EMBAG_INLINE V LoadBytes(const void* from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}

// Unsigned integers to 32-bit lanes. GCC 12 splits the generic form into halves.
template <typename T, int kLanes>
EMBAG_INLINE Vector<int32_t, kLanes> LoadWidened(const char* from) {
  using Result = Vector<int32_t, kLanes>;
#ifdef __AVX512F__
  if constexpr (kLanes == 16 && sizeof(T) == 1) {
    return Result(_mm512_cvtepu8_epi32(LoadBytes<__m128i>(from)));
  } else if constexpr (kLanes == 16) {
    return Result(_mm512_cvtepu16_epi32(LoadBytes<__m256i>(from)));
  }
#endif
#ifdef __AVX2__
  if constexpr (kLanes == 8 && sizeof(T) == 1) {
    return Result(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(LoadBytes<int64_t>(from))));
  } else if constexpr (kLanes == 8) {
    return Result(_mm256_cvtepu16_epi32(LoadBytes<__m128i>(from)));
  }
#endif
  return __builtin_convertvector(LoadBytes<Vector<T, kLanes>>(from), Result);
}

template <int kLanes>
EMBAG_INLINE Vector<float, kLanes> LoadFloat16(const char* from) {
#ifdef __AVX512F__
  if constexpr (kLanes == 16) return _mm512_cvtph_ps(LoadBytes<__m256i>(from));
#endif
#ifdef __AVX2__
  if constexpr (kLanes == 8) return _mm256_cvtph_ps(LoadBytes<__m128i>(from));
  if constexpr (kLanes == 1) return Vector<float, 1>{_cvtsh_ss(LoadBytes<uint16_t>(from))};
#endif
  Vector<float, kLanes> result = {};
  for (int i = 0; i < kLanes; ++i) result[i] = Widen(LoadBytes<Float16>(from + 2 * i));
  return result;
}

// `codes` x `scale` + `rest`, fused where the processor can, as in PyTorch's quantized kernels.
template <int kLanes>
EMBAG_INLINE Vector<float, kLanes> AddScaled(Vector<float, kLanes> rest,
                                             Vector<int32_t, kLanes> codes, float scale) {
  const auto values = __builtin_convertvector(codes, Vector<float, kLanes>);
#ifdef __AVX512F__
  if constexpr (kLanes == 16) return _mm512_fmadd_ps(values, _mm512_set1_ps(scale), rest);
#endif
#ifdef __AVX2__
  if constexpr (kLanes == 8) return _mm256_fmadd_ps(values, _mm256_set1_ps(scale), rest);
#endif
  return values * scale + rest;
}

// The lanes of `values` that the low four bits of `indices` name.
EMBAG_INLINE Vector<float, 16> Pick(Vector<float, 16> values, Vector<uint32_t, 16> indices) {
#ifdef __AVX512F__
  return _mm512_permutexvar_ps(__m512i(indices), values);
#else
  Vector<float, 16> picked = {};
  for (int i = 0; i < 16; ++i) picked[i] = values[indices[i] % 16];
  return picked;
#endif
}

// A Reader is made for one row. Load's `at` points to the byte that holds the first column.
template <Storage kStorage>
struct Reader {
  using A = std::conditional_t<kStorage == Storage::kFloat64, double, float>;
  static constexpr bool kPacked = kStorage == Storage::kInt8 || kStorage == Storage::kInt4;
  static constexpr int kBits = kStorage == Storage::kInt4   ? 4
                               : kStorage == Storage::kInt8 ? 8
                               : kStorage == Storage::kFloat16 || kStorage == Storage::kBfloat16
                                   ? 16
                                   : 8 * sizeof(A);

  template <int kLanes>
  static constexpr bool kLooksUp = kStorage == Storage::kInt4 && kLanes == 16;

  // Whether a sum takes LoadCodes and the scale, and adds the rows' minimums apart.
  template <int kLanes>
  static constexpr bool kScales = kPacked && !kLooksUp<kLanes>;

  explicit Reader(const char* row_end) {
    if constexpr (kStorage == Storage::kInt8) {
      scale = LoadBytes<float>(row_end - 8), low = LoadBytes<float>(row_end - 4);
    } else if constexpr (kStorage == Storage::kInt4) {
      scale = LoadFloat16<1>(row_end - 4)[0], low = LoadFloat16<1>(row_end - 2)[0];
    }
  }

  template <int kLanes>
  __attribute__((always_inline)) Vector<A, kLanes> Load(const char* at) const {
    using Words = Vector<uint32_t, kLanes>;
    if constexpr (kStorage == Storage::kFloat16) {
      return LoadFloat16<kLanes>(at);
    } else if constexpr (kStorage == Storage::kBfloat16) {
      return Vector<float, kLanes>(Words(LoadWidened<uint16_t, kLanes>(at)) << 16);
    } else if constexpr (kLooksUp<kLanes>) {
      // The row has only 16 values, so one register holds them, and the codes pick from it.
      const Vector<int32_t, 16> codes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
      const auto words = Words(Vector<uint64_t, 8>{} + LoadBytes<uint64_t>(at));
      return Pick(AddScaled<16>(Vector<float, 16>{} + low, codes, scale),
                  words >> Words(codes) / 2 * 4);
    } else {
      return LoadBytes<Vector<A, kLanes>>(at);
    }
  }

  template <int kLanes>
  __attribute__((always_inline)) static Vector<int32_t, kLanes> LoadCodes(const char* at) {
    if constexpr (kStorage == Storage::kInt8) {
      return LoadWidened<uint8_t, kLanes>(at);
    } else {
      // Each lane shifts its own code out of a word of eight. Reading a whole word is safe, since
      // the scale and the minimum follow the codes.
      using Words = Vector<uint32_t, kLanes>;
      static constexpr uint32_t kShifts[] = {0, 4, 8, 12, 16, 20, 24, 28};
      const Words codes = (Words{} + LoadBytes<uint32_t>(at)) >> LoadBytes<Words>(kShifts) & 15;
      return Vector<int32_t, kLanes>(codes);
    }
  }

  // Loads that look up leave the columns of their two words interleaved.
  template <int kLanes>
  __attribute__((always_inline)) static Vector<A, kLanes> InOrder(Vector<A, kLanes> sums) {
    if constexpr (kLooksUp<kLanes>) {
      return Pick(sums, Vector<uint32_t, 16>{0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15});
    } else {
      return sums;
    }
  }

  float scale = 1, low = 0;
};

}  // namespace
}  // namespace embag
