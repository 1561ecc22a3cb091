// The one inner loop: a few rows times 32 columns, for weights, keys and values alike.
//
// The left side is a tile, [group][kTileRows][kGroup]. The right side is a panel of two strips;
// a strip is 16 columns, [word][column], so that one step of the sum reads one cache line.
// Each sum runs in the same order however many rows share the tile.
#pragma once

#include "element.h"

constexpr int kStrip = 16;
constexpr int kPanel = 2 * kStrip;
constexpr int kStripGroup = kGroup * kStrip;    // Elements in one group of a strip,
constexpr int kTileGroup = kGroup * kTileRows;  // and of a tile.
constexpr int kLineElements = kCacheLine / sizeof(Element);
constexpr int kStripGroupLines = kStripGroup / kLineElements;

// Where term `k` of `column` lies in a strip.
constexpr size_t strip_index(size_t k, int column) {
  return (k / kWordElements * kStrip + column) * kWordElements + k % kWordElements;
}

// Where `row` starts in consecutive tiles of `groups` groups each.
constexpr size_t tile_index(size_t row, int groups) {
  return row / kTileRows * groups * kTileGroup + row % kTileRows * kGroup;
}

// Writes an encoded row, whole words at a time, as one column of a strip.
inline void store_column(Element* strip, int column, const Element* terms, int count) {
  for (int k = 0; k < count; k += kWordElements)
    std::memcpy(strip + strip_index(k, column), terms + k, 4);
}

ALWAYS_INLINE void prefetch(const void* start, int lines) {
  for (int line = 0; line < lines; line++)
    __builtin_prefetch(static_cast<const char*>(start) + line * kCacheLine);
}

template <int Rows, int Vectors, class Locate>
__attribute__((noinline)) void multiply_rows(const Element* tile, int groups, const Locate& locate,
                                             int first_strip, float* out, int out_stride) {
  constexpr int kStripVectors = kStrip / kLanes;
  constexpr int kStrips = Vectors / kStripVectors;
  Sums sums[Rows][Vectors] = {};
  for (int group = 0; group < groups; group++, tile += kTileGroup) {
    const Element* strips[kStrips];
#pragma GCC unroll 2
    for (int s = 0; s < kStrips; s++) strips[s] = locate(first_strip + s, group);
#pragma GCC unroll 8
    for (int k = 0; k < kGroup; k += kWordElements) {
      Sums columns[Vectors];
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; v++)
        columns[v] =
            load<Sums>(strips[v / kStripVectors] + strip_index(k, v % kStripVectors * kLanes));
#pragma GCC unroll 16
      for (int row = 0; row < Rows; row++) {
        const Sums word = splat_word(tile + row * kGroup + k);
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; v++)
          sums[row][v] = add_products(sums[row][v], columns[v], word);
      }
    }
  }
#pragma GCC unroll 16
  for (int row = 0; row < Rows; row++)
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; v++)
      store(out + row * out_stride + v * kLanes, __builtin_convertvector(sums[row][v], Floats));
}

// out[row][column] = the unscaled sum, for the first `rows` of a tile and one panel.
// locate(strip, group) finds a group of strip 0 or 1, and may prefetch what comes later.
template <int Rows = kTileRows, class Locate>
ALWAYS_INLINE void multiply_tile(const Element* tile, int rows, int groups, const Locate& locate,
                                 float* out, int out_stride) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_tile<Rows - 1>(tile, rows, groups, locate, out, out_stride);
  // With registers to spare, take both strips at once: two streams read memory faster than one.
  constexpr int kVectors = Rows * 3 <= kTileRows ? kPanel / kLanes : kTileVectors;
  for (int column = 0; column < kPanel; column += kVectors * kLanes)
    multiply_rows<Rows, kVectors>(tile, groups, locate, column / kStrip, out + column, out_stride);
}
