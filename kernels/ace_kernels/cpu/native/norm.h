// The RMS norm.
#pragma once

#include <cmath>

#include "abi.h"
#include "vector.h"

inline float inverse_rms(const float* row, int width, float epsilon) {
  Floats squares = {};
  for (int i = 0; i < width; i += kLanes) {
    const Floats value = load_within(row, i, width);
    squares = multiply_add(value, value, squares);
  }
  return 1 / std::sqrt(sum_of(squares) / width + epsilon);
}

// out = norm(row), plus `residual` unless that is null. `out` may be `row`.
inline void normalize(const float* row, int width, const Norm& norm, const float* residual,
                      float* out) {
  const float factor = inverse_rms(row, width, norm.epsilon);
  for (int i = 0; i < width; i += kLanes) {
    Floats value = load_within(row, i, width) * factor * load_within(norm.weight, i, width);
    if (residual) value += load_within(residual, i, width);
    store_within(out, i, width, value);
  }
}
