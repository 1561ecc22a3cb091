// Quantized weights, which widen in registers to the elements of plain ones.
//
// A span is 32 terms of a strip: an element for each column, its multiplier, then the codes.
// A code's value, as a byte, times multiplier / 128 is the weight in units of its row's scale. So
// fixed-point sums stay exact, and the inputs of the multiply keep all their 16 bits.
#pragma once

#include "abi.h"
#include "tile.h"

template <Format Codes>
struct QuantizedReader {
  static constexpr int kCodeBits = Codes == Format::kMxfp4 ? 4 : 8;
  static constexpr int kTerms = 32;
  static constexpr int kMultiplierBytes = kStrip * sizeof(Element);
  static constexpr int kBytes = kMultiplierBytes + kTerms * kStrip * kCodeBits / 8;

  // E2M1 floats, in sixteenths.
  static constexpr int8_t kE2M1[] = {0, 8,  16,  24,  32,  48,  64,  96,
                                     0, -8, -16, -24, -32, -48, -64, -96};
  // What a value of 1 stands for. It brings each format's values within a byte's range.
  static constexpr float kUnit = Codes == Format::kFp8 ? 4 : Codes == Format::kMxfp4 ? 1.0f / 16 : 1;

  Cursor cursor;
  Prefetcher ahead;
  const char* span = nullptr;

  ALWAYS_INLINE void advance() {
    span = cursor.next();
    ahead.fetch();
  }

  ALWAYS_INLINE Sums words(int k, int column) const {
    if constexpr (Codes == Format::kFp8) return e4m3_words(k, column);
    // Each code moves to the high byte of its int16.
    const Halves fields = load<Halves>(span + offset_of(k, column));
    const int shift = shift_of(k);
    Ints values = (Ints)((shift < 8 ? fields << (8 - shift) : fields >> (shift - 8)) & kHighCode);
    if (kCodeBits == 4) values = look_up(kE2M1, values);
    const char* multipliers = span + column * sizeof(Element);
#if FIXED_POINT
    return scale_pairs(values, load_as_pairs(multipliers));
#else
    const Ints high = (Ints)(k % 2 ? (Bits)values & 0xFFFF0000 : (Bits)values << 16);
    return __builtin_convertvector(high, Floats) * (load(multipliers) * 0x1p-31f);
#endif
  }

  // Code `k` of a row, as quantization.py stores it.
  static int code_at(const uint8_t* codes, int k) {
    return codes[k * kCodeBits / 8] >> (k * kCodeBits % 8) & kCodeMask;
  }

  static float value_of(int code) {
    if (Codes == Format::kMxfp4) return kE2M1[code];
    if (Codes == Format::kInt8) return static_cast<int8_t>(code);
    if ((code & 0x7F) == 0x7F) return NAN;
    const uint32_t bits = (code & 0x80u) << 24 | (code & 0x7F) << 20;
    return load<float>(&bits) * (kE4M3Factor / kUnit);
  }

  static void store_column(char* span, int column, float multiplier, const uint8_t* codes) {
    const Element rounded = kFixedPoint ? std::lrint(multiplier) : multiplier;
    store(span + column * sizeof(Element), rounded);
    uint16_t fields[kTerms / kLineTerms][2] = {};
    for (int k = 0; k < kTerms; k++)
      fields[k / kLineTerms][k % 2] |= code_at(codes, k) << shift_of(k);
    for (int k = 0; k < kTerms; k += kLineTerms)
      std::memcpy(span + offset_of(k, column), fields[k / kLineTerms], 4);
  }

 private:
  static constexpr int kCodeMask = (1 << kCodeBits) - 1;
  static constexpr uint16_t kHighCode = kCodeMask << 8;
  static constexpr int kLineTerms = 32 / kCodeBits;

  // With its bits in a float's places, an E4M3 number is too small by this factor.
  static constexpr float kE4M3Factor = 0x1p120f;

  // E4M3 spans more powers of two than an int16 does, so its codes widen by way of floats.
  ALWAYS_INLINE Sums e4m3_words(int k, int column) const {
    const Bits fields = load<Bits>(span + offset_of(k, column));
    const auto term = [&](int at) {
      const Ints on_top = (Ints)(fields << (24 - at % 2 * 16 - shift_of(at)));
      return (Floats)((Bits)(on_top >> 4) & 0x87F00000);
    };
    const char* multipliers = span + column * sizeof(Element);
    constexpr float kFactor = kE4M3Factor / kUnit / 128;
#if FIXED_POINT
    const Floats factor = __builtin_convertvector(load_as_pairs(multipliers) >> 16, Floats) * kFactor;
    const auto rounded = [&](int at) { return (Bits)multiply_add(term(at), factor, splat(kRounder)); };
    return (Ints)((rounded(k) & 0xFFFF) | rounded(k + 1) << 16);
#else
    return term(k) * (load(multipliers) * kFactor);
#endif
  }

  // A column has a word in each line. Even terms lie in the word's first half, odd in its second.
  static constexpr int offset_of(int k, int column) {
    return kMultiplierBytes + k / kLineTerms * kCacheLine + 4 * column;
  }
  static constexpr int shift_of(int k) { return k % kLineTerms / 2 * kCodeBits; }
};
