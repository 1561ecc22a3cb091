// All that differs between instruction sets: the vector width, the register tile, and three
// operations. The other files use only these and the compiler's generic vector arithmetic.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(FORM_AVX512) || defined(FORM_AVX2)
#include <immintrin.h>
#elif defined(FORM_NEON)
#include <arm_neon.h>
#endif

// A tile keeps kTileRows x kTileVectors sums in registers. All three come from forms.py.
constexpr int kLanes = LANES;
constexpr int kTileRows = TILE_ROWS;
constexpr int kTileVectors = TILE_VECTORS;

// How far ahead to fetch a stream of weights. On AVX2 cores, reaching further slows it down.
constexpr int kPrefetchBytes = kLanes == 16 ? 2048 : 512;

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));

#define ALWAYS_INLINE inline __attribute__((always_inline))

// multiply_add(a, b, c) is a * b + c. maximum(a, b) is the larger, lane by lane.
// add_pair_products(sums, a, b) reads each lane of a and b as two int16, and adds both products.

#if defined(FORM_AVX512)

ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
ALWAYS_INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
ALWAYS_INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  sums = (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#else
  sums += (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#endif
  asm("" : "+v"(sums));  // Or the compiler reorders the additions, and runs out of registers.
  return sums;
}

#elif defined(FORM_AVX2)

ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
ALWAYS_INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
ALWAYS_INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
  // Given intrinsics, compilers hoist the multiplies and spill the sums.
  Ints products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
  return sums;
}

#elif defined(FORM_NEON)

ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
ALWAYS_INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
ALWAYS_INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
  // A tile shares each operand among several sums, so it narrows each only once.
  sums = vmlal_s16(sums, vmovn_s32(a), vmovn_s32(b));
  return vmlal_s16(sums, vshrn_n_s32(a, 16), vshrn_n_s32(b, 16));
}

#else

ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
ALWAYS_INLINE Floats maximum(Floats a, Floats b) {
  const Ints larger = a > b;
  return (Floats)(((Ints)a & larger) | ((Ints)b & ~larger));
}
ALWAYS_INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
  const auto low = [](Ints pairs) { return (Ints)((Bits)pairs << 16) >> 16; };
  return sums + low(a) * low(b) + (a >> 16) * (b >> 16);
}

#endif

// Tells the core that this is a spin loop.
ALWAYS_INLINE void relax() {
#if defined(__x86_64__)
  asm volatile("pause");
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}
