// All that differs between instruction sets: the vector width, the register tile, and five
// operations. The other files use only these and the compiler's generic vector arithmetic.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(ISA_AVX512) || defined(ISA_AVX2)
#include <immintrin.h>
#elif defined(ISA_NEON)
#include <arm_neon.h>
#endif

// A tile keeps kTileRows x kTileVectors sums in registers. The macros come from isa.py.
constexpr int kLanes = LANES;
constexpr int kTileRows = TILE_ROWS;
constexpr int kTileVectors = TILE_VECTORS;

constexpr int kPrefetchBytes = PREFETCH_BYTES;
constexpr int kPrefetchLocality = 4 - PREFETCH_CACHE;  // As __builtin_prefetch names a cache.

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(4 * kLanes)));

#define ALWAYS_INLINE inline __attribute__((always_inline))

// multiply_add(a, b, c) is a * b + c. maximum(a, b) is the larger, lane by lane.
// add_pair_products(sums, a, b) reads each lane of a and b as two int16, and adds both products.
// scale_pairs(a, b) is a * b / 2^15 for each int16, rounded to nearest with ties upward.
// look_up(table, indices) replaces each byte, which is below 16, with that entry of the table.

#if defined(ISA_AVX512)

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
ALWAYS_INLINE Ints scale_pairs(Ints a, Ints b) {
  return (Ints)_mm512_mulhrs_epi16((__m512i)a, (__m512i)b);
}
ALWAYS_INLINE Ints look_up(const int8_t* table, Ints indices) {
  const __m512i entries = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table));
  return (Ints)_mm512_shuffle_epi8(entries, (__m512i)indices);
}

#elif defined(ISA_AVX2)

ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
ALWAYS_INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
ALWAYS_INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
#if defined(__AVXVNNI__)
  sums = (Ints)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
  asm("" : "+x"(sums));
#else
  // Given intrinsics, compilers hoist the multiplies and spill the sums.
  Ints products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
#endif
  return sums;
}
ALWAYS_INLINE Ints scale_pairs(Ints a, Ints b) {
  return (Ints)_mm256_mulhrs_epi16((__m256i)a, (__m256i)b);
}
ALWAYS_INLINE Ints look_up(const int8_t* table, Ints indices) {
  const __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table));
  return (Ints)_mm256_shuffle_epi8(entries, (__m256i)indices);
}

#elif defined(ISA_NEON)

ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
ALWAYS_INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
ALWAYS_INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
  // A tile shares each operand among several sums, so it narrows each only once.
  sums = vmlal_s16(sums, vmovn_s32(a), vmovn_s32(b));
  return vmlal_s16(sums, vshrn_n_s32(a, 16), vshrn_n_s32(b, 16));
}
ALWAYS_INLINE Ints scale_pairs(Ints a, Ints b) {
  return (Ints)vqrdmulhq_s16((int16x8_t)a, (int16x8_t)b);
}
ALWAYS_INLINE Ints look_up(const int8_t* table, Ints indices) {
  return (Ints)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices);
}

#else

ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
ALWAYS_INLINE Floats maximum(Floats a, Floats b) {
  const Ints larger = a > b;
  return (Floats)(((Ints)a & larger) | ((Ints)b & ~larger));
}
ALWAYS_INLINE Ints low_of(Ints pairs) { return (Ints)((Bits)pairs << 16) >> 16; }
ALWAYS_INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
  return sums + low_of(a) * low_of(b) + (a >> 16) * (b >> 16);
}
ALWAYS_INLINE Ints scale_pairs(Ints a, Ints b) {
  const auto scale = [](Ints x, Ints y) { return (Bits)((x * y + 0x4000) >> 15); };
  return (Ints)((scale(low_of(a), low_of(b)) & 0xFFFF) | scale(a >> 16, b >> 16) << 16);
}
ALWAYS_INLINE Ints look_up(const int8_t* table, Ints indices) {
  typedef int8_t Bytes __attribute__((vector_size(sizeof(Ints))));
  Bytes bytes = (Bytes)indices;
  for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = table[bytes[i]];
  return (Ints)bytes;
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
