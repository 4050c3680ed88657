// Reads and writes a matrix four columns at a time. `column` is always a multiple of four, and less
// than the width. Columns past the width read as zero and are not written.
#pragma once

#include <cuda_fp16.h>

#include "cc/core/half.h"
#include "cc/core/types.h"
#include "cc/cuda/launch.cuh"

#define EMBAG_EACH_OF_QUAD(k) _Pragma("unroll") for (int k = 0; k < kQuad; ++k)

namespace embag::gpu {

template <typename T>
struct alignas(kQuad * sizeof(T)) Quad {
  T at[kQuad];
};

EMBAG_INLINE int QuadsIn(int width) { return (width + kQuad - 1) / kQuad; }

struct Matrix {
  Matrix() = default;
  Matrix(const void* values, int64_t width, Storage storage = Storage::kFloat32)  // or int32
      : data(static_cast<char*>(const_cast<void*>(values))),
        row_bytes(RowBytes(storage, width)),
        width(width),
        storage(storage),
        aligned(storage != Storage::kInt8 && storage != Storage::kInt4 && width % kQuad == 0 &&
                reinterpret_cast<uintptr_t>(values) % RowBytes(storage, kQuad) == 0) {}

  template <typename T>
  __device__ T* Row(int64_t row) const {
    return reinterpret_cast<T*>(data + row * row_bytes);
  }

  char* data = nullptr;
  int64_t row_bytes = 0;
  int width = 0;
  Storage storage = Storage::kFloat32;
  bool aligned = false;  // one vector instruction moves any quad
};

template <typename T>
__device__ Quad<T> LoadAligned(const Matrix& matrix, int64_t row, int column) {
  return *reinterpret_cast<const Quad<T>*>(matrix.Row<T>(row) + column);
}

template <typename T>
__device__ Quad<T> Load(const Matrix& matrix, int64_t row, int column) {
  if (matrix.aligned) return LoadAligned<T>(matrix, row, column);
  Quad<T> quad = {};
  EMBAG_EACH_OF_QUAD(k) {
    if (column + k < matrix.width) quad.at[k] = matrix.Row<T>(row)[column + k];
  }
  return quad;
}

template <typename T>
__device__ void Store(const Matrix& matrix, int64_t row, int column, const Quad<T>& quad) {
  if (matrix.aligned) {
    *reinterpret_cast<Quad<T>*>(matrix.Row<T>(row) + column) = quad;
    return;
  }
  EMBAG_EACH_OF_QUAD(k) {
    if (column + k < matrix.width) matrix.Row<T>(row)[column + k] = quad.at[k];
  }
}

template <typename T>
__device__ Quad<float> Widened(const Quad<T>& quad) {
  Quad<float> wide;
  EMBAG_EACH_OF_QUAD(k) {
    if constexpr (std::is_same_v<T, Float16>) {  // one instruction, where Widen takes ten
      wide.at[k] = __half2float(__ushort_as_half(static_cast<uint16_t>(quad.at[k])));
    } else if constexpr (std::is_same_v<T, Bfloat16>) {
      wide.at[k] = Widen(quad.at[k]);
    } else {
      wide.at[k] = quad.at[k];
    }
  }
  return wide;
}

template <typename Half>
__device__ Quad<Half> Narrowed(const Quad<float>& quad) {
  Quad<Half> narrow;
  EMBAG_EACH_OF_QUAD(k) narrow.at[k] = Narrow<Half>(quad.at[k]);
  return narrow;
}

// A packed row's scale and minimum follow its codes at any address, so they are read by the byte.
template <int kBits>
__device__ Quad<float> Unpacked(const Matrix& matrix, int64_t row, int column) {
  const uint8_t* const codes = matrix.Row<uint8_t>(row);
  const auto number = [&](int from_end) {
    const uint8_t* const bytes = codes + matrix.row_bytes - from_end * (kBits / 2);
    const uint32_t low = bytes[0] | bytes[1] << 8;
    if (kBits == 4) return Widen(static_cast<Float16>(low));
    return BitCast<float>(low | static_cast<uint32_t>(bytes[2] | bytes[3] << 8) << 16);
  };
  const float scale = number(2), minimum = number(1);
  Quad<float> quad = {};
  EMBAG_EACH_OF_QUAD(k) {
    const int c = column + k;
    if (c >= matrix.width) continue;
    const int code = kBits == 8 ? codes[c] : codes[c / 2] >> (c % 2 * 4) & 15;
    quad.at[k] = code * scale + minimum;
  }
  return quad;
}

// From float32, float16 or bfloat16.
__device__ inline Quad<float> LoadFloats(const Matrix& matrix, int64_t row, int column) {
  if (matrix.storage == Storage::kFloat16) return Widened(Load<Float16>(matrix, row, column));
  if (matrix.storage == Storage::kBfloat16) return Widened(Load<Bfloat16>(matrix, row, column));
  return Load<float>(matrix, row, column);
}

// From any storage.
__device__ inline Quad<float> LoadValues(const Matrix& matrix, int64_t row, int column) {
  if (matrix.storage == Storage::kInt8) return Unpacked<8>(matrix, row, column);
  if (matrix.storage == Storage::kInt4) return Unpacked<4>(matrix, row, column);
  return LoadFloats(matrix, row, column);
}

}  // namespace embag::gpu
