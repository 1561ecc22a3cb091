// The number format of weights, KV and a multiply's inputs: float32, or 16-bit fixed point.
//
// In fixed point, a row is int16 values and one float scale. Two rows whose L2 norms are at most
// 46,340 have a dot product that fits int32, as does each partial sum (Cauchy-Schwarz). So sums
// are exact and their only error is the rounding of the inputs.
#pragma once

#include <cmath>
#include <type_traits>

#include "vector.h"

constexpr bool kFixedPoint = FIXED_POINT;

using Element = std::conditional_t<kFixedPoint, int16_t, float>;
using Sums = std::conditional_t<kFixedPoint, Ints, Floats>;

// Multiplies move 32-bit words: a float, or two int16 that are neighbours along the sum.
constexpr int kWordElements = 4 / sizeof(Element);

constexpr float kLargestElement = 32700;
constexpr float kLargestNorm = 46000;  // Leaves room for rounding, in rows of up to 100,000.
constexpr float kSmallestScale = 1e-30f;

// Winograd's product (winograd.h) adds a weight to an input, so each gets half the range.
constexpr bool kWinograd = WINOGRAD && kFixedPoint;
constexpr float kLargestFactor = kWinograd ? kLargestElement / 2 : kLargestElement;

ALWAYS_INLINE Floats add_products(Floats sums, Floats a, Floats b) {
  return multiply_add(a, b, sums);
}
ALWAYS_INLINE Ints add_products(Ints sums, Ints a, Ints b) { return add_pair_products(sums, a, b); }

ALWAYS_INLINE Floats splat_word(const float* word) { return splat(*word); }
ALWAYS_INLINE Ints splat_word(const int16_t* word) { return Ints{} + load<int32_t>(word); }

// The scale, of at least `least`, that fits a row's L2 norm within kLargestNorm.
inline float scale_to_fit(float sum_of_squares, float least) {
  // A NaN comes first, so that it survives std::max and shows in the result.
  return std::max({std::sqrt(sum_of_squares) / kLargestNorm, least, kSmallestScale});
}

// The size of a row, gathered vector by vector.
struct Extent {
  Floats squares = {}, peak = {};

  ALWAYS_INLINE void add(Floats value) {
    squares += value * value;
    peak = maximum(peak, maximum(value, -value));
  }

  // The scale that fits the elements within `largest`, and their L2 norm within kLargestNorm.
  ALWAYS_INLINE float scale(float largest) const {
    return kFixedPoint ? scale_to_fit(sum_of(squares), maximum_of(peak) / largest) : 1;
  }
};

// Sums run in groups of this many terms, and rows are padded with zeros to whole groups.
constexpr int kGroup = 16;

// Multiplies one group of floats by `factor`, and stores it as elements.
ALWAYS_INLINE void store_group(Element* to, const float* from, float factor) {
#if FIXED_POINT
  typedef int32_t GroupInts __attribute__((vector_size(4 * kGroup)));
  typedef int16_t GroupShorts __attribute__((vector_size(2 * kGroup)));
  Floats rounded[kGroup / kLanes];
#pragma GCC unroll 4
  for (int i = 0; i < kGroup / kLanes; i++)
    rounded[i] = multiply_add(load(from + i * kLanes), splat(factor), splat(kRounder));
  GroupInts words;
  std::memcpy(&words, rounded, sizeof words);
  store(to, __builtin_convertvector(words, GroupShorts));
#else
  for (int i = 0; i < kGroup; i += kLanes) store(to + i, load(from + i) * factor);
#endif
}

// Converts a row to elements of that scale, with `group_stride` from group to group.
ALWAYS_INLINE void store_row(const float* row, int width, float scale, Element* to,
                             int group_stride) {
  const float inverse = 1 / scale;
  const int whole = width / kGroup * kGroup;
  for (int i = 0; i < whole; i += kGroup, to += group_stride) store_group(to, row + i, inverse);
  if (whole < width) {
    float padded[kGroup] = {};
    std::copy(row + whole, row + width, padded);
    store_group(to, padded, inverse);
  }
}

// Converts a row to elements, and returns their scale.
inline float encode_row(const float* row, int width, Element* to, int group_stride,
                        float largest = kLargestElement) {
  Extent extent;
  for (int i = 0; i < width; i += kLanes) extent.add(load_within(row, i, width));
  const float scale = extent.scale(largest);
  store_row(row, width, scale, to, group_stride);
  return scale;
}
