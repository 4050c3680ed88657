#pragma once

#include "cc/core/half.h"

inline embag::Float16 __ushort_as_half(uint16_t bits) { return static_cast<embag::Float16>(bits); }
inline float __half2float(embag::Float16 value) { return embag::Widen(value); }
