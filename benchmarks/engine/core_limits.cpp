// Loops that do nothing but multiply, or nothing but read memory. core_limits.py times them.

#include "vector.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// As many independent sums as a tile has, so that no instruction waits for another.
constexpr int kSums = kTileRows * kTileVectors;

// The compiler must assume that this reads and changes the vector.
template <class Vector>
ALWAYS_INLINE void do_not_optimize(Vector& vector) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(vector));
#else
  asm volatile("" : "+w"(vector));
#endif
}

template <class Vector, class Body>
ALWAYS_INLINE int64_t repeat(int64_t rounds, int products_per_lane, const Body& body) {
  Vector sums[kSums] = {}, factor = {};
  for (int64_t round = 0; round < rounds; round++)
#pragma GCC unroll 32
    for (int i = 0; i < kSums; i++) {
      do_not_optimize(factor);
      sums[i] = body(sums[i], factor);
      do_not_optimize(sums[i]);
    }
  return rounds * kSums * kLanes * products_per_lane;
}

// Each of these three returns how many products it added up.

EXPORT int64_t multiply_float32(int64_t rounds) {
  return repeat<Floats>(rounds, 1, [](Floats sums, Floats x) { return multiply_add(x, x, sums); });
}

EXPORT int64_t multiply_int16(int64_t rounds) {
  return repeat<Ints>(rounds, 2, [](Ints sums, Ints x) { return add_pair_products(sums, x, x); });
}

EXPORT int64_t multiply_bfloat16(int64_t rounds) {
#if defined(ISA_AVX512)
  if (__builtin_cpu_supports("avx512bf16"))
    return repeat<Floats>(rounds, 2, [](Floats sums, Floats x) {
      asm("vdpbf16ps %1, %1, %0" : "+v"(sums) : "v"(x));
      return sums;
    });
#endif
  return 0;
}

// Reads `bytes` as `streams` streams at once, and returns how many it read.
EXPORT int64_t read_memory(const char* memory, int64_t bytes, int64_t streams) {
  constexpr int kRun = 4 * kCacheLine;
  const int64_t length = bytes / streams / kRun * kRun;
  for (int64_t at = 0; at < length; at += kRun)
    for (int64_t stream = 0; stream < streams; stream++)
#pragma GCC unroll 16
      for (int i = 0; i < kRun; i += sizeof(Ints)) {
        Ints value = load<Ints>(memory + stream * length + at + i);
        do_not_optimize(value);
      }
  return streams * length;
}
