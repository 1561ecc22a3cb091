// The one inner loop: a few rows times 32 columns, for weights, keys and values alike.
//
// The left side is a tile, [group][kTileRows][kGroup]. The right side is a panel of two strips;
// a strip is 16 columns, [word][column], so that one step of the sum reads one cache line.
// Each sum runs in the same order however many rows share the tile.
//
// A reader walks down one strip. advance() moves it to the next kTerms terms, and prefetches;
// words(k, column) then gives a vector of columns at term k of those.
#pragma once

#include "element.h"

constexpr int kStrip = 16;
constexpr int kPanel = 2 * kStrip;
constexpr int kStripGroup = kGroup * kStrip;    // Elements in one group of a strip,
constexpr int kTileGroup = kGroup * kTileRows;  // and of a tile.
constexpr int kStripGroupBytes = kStripGroup * sizeof(Element);
constexpr int kStripGroupLines = kStripGroupBytes / kCacheLine;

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

// Steps through memory by `hop` and `stride - hop` in turn: along two streams at once.
struct Cursor {
  const char* at;
  ptrdiff_t hop, stride;

  static Cursor straight(const void* at, int step) {
    return {static_cast<const char*>(at), step, 2 * step};
  }

  ALWAYS_INLINE const char* next() {
    const char* current = at;
    at += hop;
    hop = stride - hop;
    return current;
  }
};

// The lines that a reader prefetches each time it advances.
struct Prefetcher {
  Cursor cursor;
  int lines;

  ALWAYS_INLINE void fetch() {
    if (lines) prefetch(cursor.next(), lines);
  }
};

struct PlainReader {
  static constexpr int kTerms = kGroup;
  static constexpr int kBytes = kStripGroupBytes;

  Cursor cursor;
  Prefetcher ahead;
  const char* group = nullptr;

  ALWAYS_INLINE void advance() {
    group = cursor.next();
    ahead.fetch();
  }

  ALWAYS_INLINE Sums words(int k, int column) const {
    return load<Sums>(group + strip_index(k, column) * sizeof(Element));
  }
};

template <int Rows, int Vectors, class Reader>
__attribute__((noinline)) void multiply_rows(const Element* tile, int groups, const Reader* readers,
                                             float* out, int out_stride) {
  constexpr int kStripVectors = kStrip / kLanes;
  constexpr int kStepGroups = Reader::kTerms / kGroup;
  constexpr bool kBothStrips = Vectors > kStripVectors;
  Reader first = readers[0], second = readers[kBothStrips];
  Sums sums[Rows][Vectors] = {};
  for (const Element* end = tile + groups * kTileGroup; tile < end;
       tile += kStepGroups * kTileGroup) {
    first.advance();
    if (kBothStrips) second.advance();
#pragma GCC unroll 16
    for (int k = 0; k < Reader::kTerms; k += kWordElements) {
      Sums columns[Vectors];
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; v++)
        columns[v] = (v < kStripVectors ? first : second).words(k, v % kStripVectors * kLanes);
#pragma GCC unroll 16
      for (int row = 0; row < Rows; row++) {
        const Sums word = splat_word(tile + k / kGroup * kTileGroup + row * kGroup + k % kGroup);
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

// out[row][column] = the unscaled sum, for up to `Rows` rows of a tile and one panel.
template <int Rows = kTileRows, class Reader>
ALWAYS_INLINE void multiply_tile(const Element* tile, int rows, int groups,
                                 const Reader (&readers)[2], float* out, int out_stride) {
  if constexpr (Rows > 1)
    if (rows < Rows) return multiply_tile<Rows - 1>(tile, rows, groups, readers, out, out_stride);
  // With registers to spare, take both strips at once, to read more streams of memory.
  constexpr int kVectors = Rows * 3 <= kTileRows ? kPanel / kLanes : kTileVectors;
  for (int column = 0; column < kPanel; column += kVectors * kLanes)
    multiply_rows<Rows, kVectors>(tile, groups, readers + column / kStrip, out + column,
                                  out_stride);
}
