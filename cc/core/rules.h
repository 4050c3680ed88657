// The optimizers' rules for one value, in Keras's order of operations. Shared by the CPU and the
// GPU; tf_embag/backends/portable/rules.py has the same ones in stock ops.
#pragma once

#include <math.h>

#include "cc/core/inline.h"

namespace embag {

enum class Rule { kSgd, kMomentum, kNesterov, kAdagrad, kRowwiseAdagrad, kAdam, kAmsgrad, kFtrl };

struct RuleInfo {
  const char* name;
  int slots;
  int settings;  // beyond the weight decay and the rate
};

// In the order of Rule.
constexpr RuleInfo kRules[] = {
    {"sgd", 0, 0},
    {"momentum", 1, 1},
    {"nesterov", 1, 1},
    {"adagrad", 1, 1},
    {"rowwise_adagrad", 1, 1},
    {"adam", 2, 4},
    {"amsgrad", 3, 4},
    {"ftrl", 2, 4},
};
constexpr int kMaxSlots = 3;

template <typename A>
struct Settings {
  A decay = 0;
  A rate = 0;
  A own[4] = {};  // as ApplyRule names them
  A penalty = 0;  // twice row_l2
};

// The gradient of a value in a touched row, with that of row_l2. `w` has not been decayed.
template <typename A>
EMBAG_INLINE A Penalized(const Settings<A>& s, A w, A g) {
  return g + w * s.penalty;
}

template <typename A>
EMBAG_INLINE A Decayed(const Settings<A>& s, A w) {
  return w - w * s.decay * s.rate;
}

// By the C names: C++'s overloads are inline functions, which kernels.cc must not call.
EMBAG_INLINE float Sqrt(float x) { return sqrtf(x); }
EMBAG_INLINE double Sqrt(double x) { return sqrt(x); }
EMBAG_INLINE float Power(float x, float power) { return power == 0.5f ? sqrtf(x) : powf(x, power); }
EMBAG_INLINE double Power(double x, double power) { return power == 0.5 ? sqrt(x) : pow(x, power); }

// Row-wise Adagrad's step is this times the gradient. `h` already holds the row's mean square.
template <typename A>
EMBAG_INLINE A RowwiseRate(const Settings<A>& s, A h) {
  const A epsilon = s.own[0];
  return s.rate / (Sqrt(h) + epsilon);
}

// Returns the new value of `w`, and updates its `state`. Only row-wise Adagrad reads `mean_square`.
template <Rule kRule, typename A>
EMBAG_INLINE A ApplyRule(const Settings<A>& s, A w, A g, A (&state)[kMaxSlots], A mean_square) {
  if constexpr (kRule == Rule::kSgd) {
    return w - g * s.rate;
  } else if constexpr (kRule == Rule::kMomentum || kRule == Rule::kNesterov) {
    const A momentum = s.own[0];
    const A m = state[0] = state[0] * momentum - g * s.rate;
    return w + (kRule == Rule::kNesterov ? m * momentum - g * s.rate : m);
  } else if constexpr (kRule == Rule::kAdagrad) {
    const A epsilon = s.own[0];
    return w - s.rate * g / Sqrt((state[0] += g * g) + epsilon);
  } else if constexpr (kRule == Rule::kRowwiseAdagrad) {
    return w - RowwiseRate(s, state[0] += mean_square) * g;
  } else if constexpr (kRule == Rule::kAdam || kRule == Rule::kAmsgrad) {
    const A alpha = s.own[0], gain_1 = s.own[1], gain_2 = s.own[2], epsilon = s.own[3];
    const A m = state[0] += (g - state[0]) * gain_1;
    A v = state[1] += (g * g - state[1]) * gain_2;
    if constexpr (kRule == Rule::kAmsgrad) v = state[2] = v <= state[2] ? state[2] : v;
    return w - m * alpha / (Sqrt(v) + epsilon);
  } else {
    const A power = s.own[0], l1 = s.own[1], l2 = s.own[2], shrinkage = s.own[3];
    const A before = Power(state[0], power), after = Power(state[0] += g * g, power);
    const A z = state[1] += g + 2 * shrinkage * w - (after - before) / s.rate * w;
    return ((z < -l1 ? -l1 : z > l1 ? l1 : z) - z) / (after / s.rate + 2 * l2);
  }
}

}  // namespace embag
