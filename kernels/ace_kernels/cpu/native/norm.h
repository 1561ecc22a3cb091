// The RMS norm, and the gates that go with it.
#pragma once

#include <cmath>

#include "abi.h"
#include "vector.h"

inline float sum_of_squares(const float* row, int width) {
  Floats squares = {};
  for (int i = 0; i < width; i += kLanes) {
    const Floats value = load_within(row, i, width);
    squares = multiply_add(value, value, squares);
  }
  return sum_of(squares);
}

inline float inverse_rms(float sum_of_squares, int width, float epsilon) {
  return 1 / std::sqrt(sum_of_squares / width + epsilon);
}

// out = norm(row), plus `residual` unless that is null. `out` may be `row`.
inline void normalize(const float* row, int width, const Norm& norm, const float* residual,
                      float* out) {
  const float factor = inverse_rms(sum_of_squares(row, width), width, norm.epsilon);
  for (int i = 0; i < width; i += kLanes) {
    Floats value = load_within(row, i, width) * factor * load_within(norm.weight, i, width);
    if (residual) value += load_within(residual, i, width);
    store_within(out, i, width, value);
  }
}

// Norms each `part` floats of a row alone, in place.
inline void normalize_parts(float* row, int width, int part, const Norm& norm) {
  for (int at = 0; at < width; at += part)
    normalize(row + at, part, {norm.weight + at, norm.epsilon}, nullptr, row + at);
}

// row *= silu(gate)
inline void silu_gate(float* row, int width, const float* gate) {
  for (int i = 0; i < width; i += kLanes) {
    const Floats x = load_within(gate, i, width);
    store_within(row, i, width, load_within(row, i, width) * times_sigmoid(x, x));
  }
}

// out = row * sigmoid(gate), for a gate as wide as the row or one wide.
inline void sigmoid_gate(const float* row, int width, const float* gate, int gates, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    const Floats argument = gates == 1 ? splat(*gate) : load_within(gate, i, width);
    store_within(out, i, width, times_sigmoid(load_within(row, i, width), argument));
  }
}
