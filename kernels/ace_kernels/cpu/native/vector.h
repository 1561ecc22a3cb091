// Loads, reductions and the exponential, for vectors of any width.
#pragma once

#include <algorithm>
#include <cstddef>
#include <new>

#include "isa.h"

constexpr int kCacheLine = 64;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

template <class Value = Floats>
ALWAYS_INLINE Value load(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
ALWAYS_INLINE void store(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

// The vector at `index` of a row of `width` floats, with zeros past the row's end.
ALWAYS_INLINE Floats load_within(const float* row, int index, int width) {
  if (__builtin_expect(index + kLanes <= width, 1)) return load(row + index);
  float padded[kLanes] = {};
  if (index < width) std::copy(row + index, row + width, padded);
  return load(padded);
}

ALWAYS_INLINE void store_within(float* row, int index, int width, Floats value) {
  if (__builtin_expect(index + kLanes <= width, 1)) return store(row + index, value);
  float padded[kLanes];
  store(padded, value);
  if (index < width) std::copy(padded, padded + width - index, row + index);
}

// Loads an int16 for each lane, into both of its halves.
ALWAYS_INLINE Ints load_as_pairs(const void* from) {
  typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
  const Bits wide = __builtin_convertvector(load<Shorts>(from), Bits);
  return (Ints)(wide | wide << 16);
}

ALWAYS_INLINE Floats splat(float value) { return value - Floats{}; }  // Unlike + 0, this is free.

// The lanes of `value` from `first` to before `end`, and `filler` in the others.
ALWAYS_INLINE Floats keep_between(Floats value, int first, int end, float filler) {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Ints kept = (load<Ints>(kIndices) >= first) & (load<Ints>(kIndices) < end);
  return (Floats)(((Ints)value & kept) | ((Ints)splat(filler) & ~kept));
}

typedef float Quad __attribute__((vector_size(16)));

ALWAYS_INLINE float sum_of(Floats value) {
  Quad quads[kLanes / 4];
  store(quads, value);
#pragma GCC unroll 4
  for (int i = 1; i < kLanes / 4; i++) quads[0] += quads[i];
  return (quads[0][0] + quads[0][1]) + (quads[0][2] + quads[0][3]);
}

ALWAYS_INLINE float maximum_of(Floats value) {
  Quad quads[kLanes / 4];
  store(quads, value);
#pragma GCC unroll 4
  for (int i = 1; i < kLanes / 4; i++) quads[0] = quads[0] < quads[i] ? quads[i] : quads[0];
  return std::max(std::max(quads[0][0], quads[0][1]), std::max(quads[0][2], quads[0][3]));
}

// Adding this rounds a small float to an integer, which is left in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;
constexpr float kLog2E = 1.44269504f;

// 2 to the power x, for x up to 127. It stops at 2^-40, which keeps slow denormals out of the sums.
ALWAYS_INLINE Floats power_of_two(Floats x) {
#if FIXED_POINT  // Least-squares fits on [-1/2, 1/2], with a relative error of 4e-6 and 3e-9.
  constexpr float kTerms[] = {0.00960040924f, 0.0559169775f, 0.240237186f, 0.693121985f, 1};
#else
  constexpr float kTerms[] = {0.000153707155f,
                              0.00133998578f,
                              0.00961837328f,
                              0.0555032901f,
                              0.240226485f,
                              0.693147206f,
                              1};
#endif
  x = maximum(splat(-40), x);
  const Floats rounded = x + kRounder;
  const Floats fraction = x - (rounded - kRounder);
  Floats power = splat(kTerms[0]);
#pragma GCC unroll 8
  for (size_t i = 1; i < sizeof kTerms / sizeof *kTerms; i++)
    power = multiply_add(power, fraction, splat(kTerms[i]));
  return (Floats)((Bits)power + ((Bits)rounded << 23));
}

// x * sigmoid(argument)
ALWAYS_INLINE Floats times_sigmoid(Floats x, Floats argument) {
  return x / (1.0f + power_of_two(-maximum(splat(-60), argument * kLog2E)));
}

ALWAYS_INLINE void prefetch(const void* start, int lines) {
  for (int line = 0; line < lines; line++)
    __builtin_prefetch(static_cast<const char*>(start) + line * kCacheLine, 0, kPrefetchLocality);
}

// Aligned working memory that only grows. Growing discards its contents.
template <class Value>
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() { operator delete(data_, kAlignment); }

  Value* data() const { return data_; }

  Value* reserve(size_t count) {
    if (count > capacity_) {
      void* larger = operator new(count * sizeof(Value), kAlignment);
      operator delete(data_, kAlignment);
      data_ = static_cast<Value*>(larger);
      capacity_ = count;
    }
    return data_;
  }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  Value* data_ = nullptr;
  size_t capacity_ = 0;
};
