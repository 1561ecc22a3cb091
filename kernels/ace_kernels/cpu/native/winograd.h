// Winograd's inner product, for cores that have adders to spare while they multiply.
//
//   a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1
//
// That is one multiply for two, as the correction terms belong to a row or a column alone, and are
// summed only once. Sums may wrap on the way, but end as the very integers that tile.h gives.
#pragma once

#include <numeric>

#include "tile.h"

static_assert(!kWinograd || kLanes == kStrip, "A strip must be one vector.");

// The correction of each of a tile's rows.
inline void row_corrections(const Element* tile, int groups, uint32_t* out) {
  typedef uint64_t WordPairs __attribute__((vector_size(sizeof(Ints))));
  constexpr int kVectorElements = sizeof(Ints) / sizeof(Element);
  Ints sums[kTileGroup / kVectorElements] = {};
  for (int group = 0; group < groups; group++)
#pragma GCC unroll 8
    for (Ints& sum : sums) {
      const WordPairs words = load<WordPairs>(tile);
      sum = add_pair_products(sum, (Ints)words, (Ints)(words >> 32));
      tile += kVectorElements;
    }
  uint32_t lanes[kTileRows][kGroup / kWordElements];
  std::memcpy(lanes, sums, sizeof lanes);
  for (int row = 0; row < kTileRows; row++)
    out[row] = std::accumulate(std::begin(lanes[row]), std::end(lanes[row]), 0u);
}

// The correction of each of a strip's columns.
inline Bits column_corrections(Cursor strip, int groups) {
  PlainReader reader{strip, {}};
  Bits sums = {};
  for (int group = 0; group < groups; group++) {
    reader.advance();
    Ints part = {};
#pragma GCC unroll 4
    for (int k = 0; k < kGroup; k += 2 * kWordElements)
      part = add_pair_products(part, (Ints)reader.words(k, 0),
                               (Ints)reader.words(k + kWordElements, 0));
    sums += (Bits)part;
  }
  return sums;
}

struct Corrections {
  const uint32_t* rows;
  const Bits* strips;
};

// Every third row multiplies plainly, which keeps multipliers and adders equally busy.
constexpr bool is_plain_row(int row) { return row % 3 == 0; }

template <int Rows>
__attribute__((noinline)) void winograd_rows(const Element* tile, int groups,
                                             const PlainReader* readers,
                                             const Corrections& corrections, float* out) {
  PlainReader first = readers[0], second = readers[1];
  Ints sums[Rows][2] = {};
  for (const Element* end = tile + groups * kTileGroup; tile < end; tile += kTileGroup) {
    first.advance();
    second.advance();
#pragma GCC unroll 4
    for (int k = 0; k < kGroup; k += 2 * kWordElements) {
      const int next = k + kWordElements;
      const Ints b0[] = {(Ints)first.words(k, 0), (Ints)second.words(k, 0)};
      const Ints b1[] = {(Ints)first.words(next, 0), (Ints)second.words(next, 0)};
#pragma GCC unroll 16
      for (int row = 0; row < Rows; row++) {
        const Ints a0 = (Ints)splat_word(tile + row * kGroup + k);
        const Ints a1 = (Ints)splat_word(tile + row * kGroup + next);
#pragma GCC unroll 2
        for (int v = 0; v < 2; v++) {
          Ints& sum = sums[row][v];
          if (is_plain_row(row))
            sum = add_pair_products(add_pair_products(sum, a0, b0[v]), a1, b1[v]);
          else
            sum = add_pair_products(sum, (Ints)((Halves)a0 + (Halves)b1[v]),
                                    (Ints)((Halves)a1 + (Halves)b0[v]));
        }
      }
    }
  }
#pragma GCC unroll 16
  for (int row = 0; row < Rows; row++)
#pragma GCC unroll 2
    for (int v = 0; v < 2; v++) {
      Bits sum = (Bits)sums[row][v];
      if (!is_plain_row(row)) sum -= corrections.strips[v] + corrections.rows[row];
      store(out + row * kPanel + v * kStrip, __builtin_convertvector((Ints)sum, Floats));
    }
}

// As multiply_tile, into rows of one panel's width.
template <int Rows = kTileRows>
ALWAYS_INLINE void winograd_tile(const Element* tile, int rows, int groups,
                                 const PlainReader (&readers)[2], const Corrections& corrections,
                                 float* out) {
  if constexpr (Rows <= kTileRows / 2)  // Only a last tile is this short.
    multiply_tile<Rows>(tile, rows, groups, readers, out, kPanel);
  else if (rows < Rows)
    winograd_tile<Rows - 1>(tile, rows, groups, readers, corrections, out);
  else
    winograd_rows<Rows>(tile, groups, readers, corrections, out);
}
