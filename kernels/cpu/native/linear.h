// Packed matrices, and their multiply with the norm, bias, gate and residual fused in.
#pragma once

#include "abi.h"
#include "threads.h"
#include "tile.h"

// The column that holds one of the source matrix's rows.
inline int column_of(const Matrix& matrix, int source_row) {
  if (!matrix.gated) return source_row;
  const int output = source_row % matrix.outputs, is_up = source_row / matrix.outputs;
  return output / kStrip * kPanel + is_up * kStrip + output % kStrip;
}

inline Element* strip_of(const Matrix& matrix, size_t column) {
  const size_t strip_elements = round_up(matrix.inputs, kGroup) * kStrip;
  return static_cast<Element*>(matrix.strips) + column / kStrip * strip_elements;
}

inline void pack_row(const Matrix& matrix, int source_row, const float* weights, float bias) {
  static thread_local Scratch<Element> scratch;
  Element* encoded = scratch.reserve(round_up(matrix.inputs, kGroup));
  const int column = column_of(matrix, source_row);
  matrix.scales[column] = encode_row(weights, matrix.inputs, encoded, kGroup);
  matrix.biases[column] = bias;
  store_column(strip_of(matrix, column), column % kStrip, encoded, matrix.inputs);
}

// Reading embeddings from the packed matrix lets tied weights exist once.
inline void unpack_row(const Matrix& matrix, int column, float* out) {
  const Element* strip = strip_of(matrix, column);
  for (int k = 0; k < matrix.inputs; k++)
    out[k] = strip[strip_index(k, column % kStrip)] * matrix.scales[column];
}

// out = residual + matrix(norm(input)). The norm's weight and the residual may be null.
struct Linear {
  const Matrix& matrix;
  const float* input;
  const float* norm_weight;
  float epsilon;
  const float* residual;
  float* out;
  int rows;

  void run(Threads& threads, Scratch<Element>& tile_scratch, Scratch<float>& scale_scratch) const {
    const int tile_count = ceil_div(rows, kTileRows);
    Element* tiles = tile_scratch.reserve(size_t{1} * tile_count * groups() * kTileGroup);
    float* scales = scale_scratch.reserve(rows);
    threads.for_each(tile_count, [&](int tile) {
      for (int row = tile * kTileRows; row < std::min(rows, (tile + 1) * kTileRows); row++)
        scales[row] = encode_input(row, tiles + tile_index(row, groups()));
    });

    // A block of tiles stays in the L2 cache while every panel passes over it.
    const int tile_bytes = groups() * kTileGroup * sizeof(Element);
    const int blocks = ceil_div(tile_count, std::max(kBlockBytes / tile_bytes, 8));
    const int panels = ceil_div(matrix.outputs, matrix.gated ? kStrip : kPanel);
    threads.for_each(blocks * panels, [&](int task) {
      const int block = task / panels;
      multiply_panel(task % panels, tiles, scales, tile_count * block / blocks,
                     tile_count * (block + 1) / blocks);
    });
  }

 private:
  static constexpr int kBlockBytes = 192 << 10;
  static constexpr int kStreamAhead = kPrefetchBytes / sizeof(Element);

  int groups() const { return ceil_div(matrix.inputs, kGroup); }

  float encode_input(size_t row, Element* to) const {
    const int width = matrix.inputs;
    const float* x = input + row * width;
    if (!norm_weight) return encode_row(x, width, to, kTileGroup);
    static thread_local Scratch<float> scratch;
    float* weighted = scratch.reserve(round_up(width, kLanes));
    Floats squares = {};
    for (int i = 0; i < width; i += kLanes) {
      const Floats value = load_within(x, i, width);
      squares += value * value;
      store(weighted + i, value * load_within(norm_weight, i, width));
    }
    const float rms = std::sqrt(sum_of(squares) / width + epsilon);
    return encode_row(weighted, width, to, kTileGroup) / rms;
  }

  void multiply_panel(int panel, const Element* tiles, const float* scales, int first_tile,
                      int end_tile) const {
    const Element* weights = strip_of(matrix, panel * kPanel);
    const size_t strip_elements = groups() * kStripGroup;
    // A lone tile is bound by memory, and fetches just ahead of itself. Several have time to
    // fetch the next panel, a part each.
    const int tile_count = end_tile - first_tile;
    const int lines = ceil_div(kStripGroupLines, tile_count);
    const size_t step = lines * kLineElements;
    for (int tile = first_tile; tile < end_tile; tile++) {
      const size_t part = (tile - first_tile) * groups() * step;
      const Element* ahead = weights + (tile_count == 1 ? kStreamAhead : 2 * strip_elements + part);
      const int fetched = part < strip_elements ? lines : 0;
      const auto locate = [=](int strip, int group) {
        prefetch(ahead + strip * strip_elements + group * step, fetched);
        return weights + strip * strip_elements + group * kStripGroup;
      };
      const int first_row = tile * kTileRows, count = std::min(kTileRows, rows - first_row);
      for (int i = 0; i < count; i++) prefetch_output(panel, first_row + i);
      alignas(kCacheLine) float sums[kTileRows][kPanel];
      multiply_tile(tiles + tile_index(first_row, groups()), count, groups(), locate, sums[0],
                    kPanel);
      for (int i = 0; i < count; i++) finish(panel, first_row + i, sums[i], scales[first_row + i]);
    }
  }

  ALWAYS_INLINE void prefetch_output(int panel, size_t row) const {
    const size_t at = row * matrix.outputs + panel * (matrix.gated ? kStrip : kPanel);
    prefetch(out + at, matrix.gated ? 1 : 2);
    if (residual) prefetch(residual + at, 2);
  }

  ALWAYS_INLINE void finish(int panel, size_t row, const float* sums, float row_scale) const {
    const int width = matrix.outputs;
    const float* scales = matrix.scales + panel * kPanel;
    const float* biases = matrix.biases + panel * kPanel;
    float* out_row = out + row * width;
    const auto scaled = [&](int i) {
      return multiply_add(load(sums + i), load(scales + i) * row_scale, load(biases + i));
    };
    if (matrix.gated) {
      for (int i = 0; i < kStrip; i += kLanes) {
        const Floats gate = scaled(i), up = scaled(kStrip + i);
        const Floats decay = power_of_two(-maximum(splat(-60), gate * kLog2E));
        store_within(out_row, panel * kStrip + i, width, gate * up / (1.0f + decay));
      }
      return;
    }
    for (int i = 0; i < kPanel; i += kLanes) {
      Floats value = scaled(i);
      if (residual) value += load_within(residual + row * width, panel * kPanel + i, width);
      store_within(out_row, panel * kPanel + i, width, value);
    }
  }
};
