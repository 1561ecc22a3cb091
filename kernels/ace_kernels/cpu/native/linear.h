// The multiply by a packed matrix, with the norm, bias, gate and residual fused in.
#pragma once

#include <utility>

#include "norm.h"
#include "threads.h"
#include "weights.h"
#include "winograd.h"

// out = residual + matrix(norm(input)). The residual may be null.
class Linear {
 public:
  Linear(const Projection& projection, const float* input, const float* residual, float* out,
         int rows)
      : matrix_(*projection.matrix),
        norm_(projection.norm),
        gate_(projection.gate),
        input_(input),
        residual_(residual),
        out_(out),
        rows_(rows),
        groups_(padded_inputs(matrix_) / kGroup),
        tile_count_(ceil_div(rows, widens_in_registers() ? kWideningRows : kTileRows)),
        tile_rows_(ceil_div(rows, tile_count_)) {}

  // Takes its input from another multiply that has run: these rows of it, normed and encoded.
  void pick_input(const Linear& encoder, const int* rows) { encoder_ = &encoder, picked_ = rows; }

  struct Memory {
    Scratch<Element> tiles;
    Scratch<float> scales;
    Scratch<uint32_t> corrections;
  };

  // Runs multiplies by matrices of one shape, as one pair of loops that the threads share.
  static void run(Linear* all, int count, Threads& threads, Memory& memory) {
    int tiles = 0, tasks = 0;
    for (int i = 0; i < count; i++) {
      all[i].first_tile_ = std::exchange(tiles, tiles + all[i].tile_count_);
      all[i].first_task_ = std::exchange(tasks, tasks + all[i].blocks() * all[i].panels());
    }
    const size_t tile_elements = all->groups_ * kTileGroup;
    Element* elements = memory.tiles.reserve(tiles * tile_elements);
    float* scales = memory.scales.reserve(tiles * kTileRows);
    uint32_t* corrections = memory.corrections.reserve(tiles * kTileRows);
    for (int i = 0; i < count; i++) {
      all[i].tiles_ = elements + all[i].first_tile_ * tile_elements;
      all[i].scales_ = scales + all[i].first_tile_ * kTileRows;
      all[i].corrections_ = corrections + all[i].first_tile_ * kTileRows;
    }
    const auto owner = [&](int index, int Linear::*first) -> const Linear& {
      const auto begun = [&](const Linear& each) { return each.*first <= index; };
      return std::partition_point(all, all + count, begun)[-1];
    };
    threads.for_each(tiles, [&](int tile) {
      const Linear& linear = owner(tile, &Linear::first_tile_);
      linear.encode_tile(tile - linear.first_tile_);
    });
    threads.for_each(tasks, [&](int task) {
      const Linear& linear = owner(task, &Linear::first_task_);
      with_reader(linear.matrix_, [&](auto reader) {
        linear.multiply_block<decltype(reader)>(task - linear.first_task_);
      });
    });
  }

 private:
  static constexpr int kBlockBytes = 192 << 10;
  // With more rows than this, widening in the multiply runs out of registers.
  static constexpr int kWideningRows = kTileRows * 2 / 3;

  // For more than two tiles, it is cheaper to widen a quantized panel once, into memory.
  bool widens_in_registers() const {
    return matrix_.format != Format::kPlain && rows_ <= 2 * kWideningRows;
  }

  // A lone tile waits for memory, and would not repay the sum of its columns' corrections.
  bool uses_winograd() const { return kWinograd && tile_count_ > 1 && !widens_in_registers(); }

  int rows_in(int tile) const { return std::min(tile_rows_, rows_ - tile * tile_rows_); }
  Element* tile_at(size_t tile) const { return tiles_ + tile * groups_ * kTileGroup; }

  int panels() const { return ceil_div(matrix_.outputs, matrix_.gated ? kStrip : kPanel); }

  // A block of tiles stays in the L2 cache while every panel passes over it.
  int blocks() const {
    const int tile_bytes = groups_ * kTileGroup * sizeof(Element);
    return ceil_div(tile_count_, std::max(kBlockBytes / tile_bytes, 8));
  }

  void encode_tile(int tile) const {
    for (int i = 0, first = tile * tile_rows_; i < rows_in(tile); i++) {
      Element* to = tile_at(tile) + i * kGroup;
      encoder_ ? copy_input(first + i, to) : encode_input(first + i, to);
    }
    if (uses_winograd()) row_corrections(tile_at(tile), groups_, corrections_ + tile * kTileRows);
  }

  void encode_input(size_t row, Element* to) const {
    const int width = matrix_.inputs;
    for (int group = ceil_div(width, kGroup); group < groups_; group++)
      std::fill_n(to + group * kTileGroup, kGroup, 0);
    const float* x = input_ + row * width;
    if (!norm_.weight) {
      scales_[row] = encode_row(x, width, to, kTileGroup, kLargestFactor);
      return;
    }
    static thread_local Scratch<float> scratch;
    float* weighted = scratch.reserve(round_up(width, kLanes));
    Extent extent;
    Floats squares = {};
    for (int i = 0; i < width; i += kLanes) {
      const Floats value = load_within(x, i, width);
      const Floats product = value * load_within(norm_.weight, i, width);
      squares = multiply_add(value, value, squares);
      extent.add(product);
      store(weighted + i, product);
    }
    const float scale = extent.scale(kLargestFactor);
    store_row(weighted, width, scale, to, kTileGroup);
    scales_[row] = scale * inverse_rms(sum_of(squares), width, norm_.epsilon);
  }

  void copy_input(size_t row, Element* to) const {
    const int source = picked_[row], tile_rows = encoder_->tile_rows_;
    const Element* from = encoder_->tile_at(source / tile_rows) + source % tile_rows * kGroup;
    for (int at = 0, end = groups_ * kTileGroup; at < end; at += kTileGroup)
      std::memcpy(to + at, from + at, sizeof(Element[kGroup]));
    scales_[row] = encoder_->scales_[source];
  }

  template <class Reader>
  void multiply_block(int task) const {
    const int block = task / panels();
    multiply_panel<Reader>(task % panels(), tile_count_ * block / blocks(),
                           tile_count_ * (block + 1) / blocks());
  }

  template <class Reader>
  void multiply_panel(int panel, int first_tile, int end_tile) const {
    const Cursor stored[] = {spans_of<Reader>(matrix_, 2 * panel),
                             spans_of<Reader>(matrix_, 2 * panel + 1)};
    // A lone tile fetches just ahead of itself. Several fetch the next panel, a part each.
    const auto multiply_tiles = [&](auto reader, const Cursor* strips) {
      using Used = decltype(reader);
      const int tiles = end_tile - first_tile, bytes = panel_bytes<Reader>(matrix_);
      const int fetches = padded_inputs(matrix_) / Used::kTerms / 2;
      const bool lone = tiles == 1 && std::is_same_v<Used, Reader>;
      const int lines = ceil_div(bytes, tiles * fetches * kCacheLine);
      const int lead = lone ? kPrefetchBytes : bytes;
      const int step = lone ? Reader::kBytes : lines * kCacheLine;
      Bits corrections[2];
      if (uses_winograd())
        for (int i = 0; i < 2; i++) corrections[i] = column_corrections(strips[i], groups_);
      for (int tile = first_tile; tile < end_tile; tile++) {
        const int part = (tile - first_tile) * fetches * step;
        const auto strip = [&](int i) {
          const Cursor ahead = {stored[i].at + lead + part, stored[i].hop, step};
          return Used{strips[i], {ahead, part < bytes ? lines : 0}};
        };
        multiply<Used>(panel, tile, {strip(0), strip(1)}, corrections);
      }
    };
    if (matrix_.format == Format::kPlain || widens_in_registers())
      return multiply_tiles(Reader{}, stored);

    static thread_local Scratch<Element> scratch;
    Element* widened = scratch.reserve(2 * groups_ * kStripGroup);
    widen_panel<Reader>(matrix_, panel, widened);
    const Cursor strips[] = {Cursor::straight(widened, kStripGroupBytes),
                             Cursor::straight(widened + groups_ * kStripGroup, kStripGroupBytes)};
    multiply_tiles(PlainReader{}, strips);
  }

  template <class Reader>
  void multiply(int panel, int tile, const Reader (&readers)[2], const Bits* corrections) const {
    constexpr bool kPlain = std::is_same_v<Reader, PlainReader>;
    constexpr int kMaxRows = kPlain ? kTileRows : kWideningRows;
    const int first_row = tile * tile_rows_, count = rows_in(tile);
    for (int i = 0; i < count; i++) prefetch_output(panel, first_row + i);
    prefetch(matrix_.scales + panel * kPanel, 2);
    prefetch(matrix_.biases + panel * kPanel, 2);
    alignas(kCacheLine) float sums[kTileRows][kPanel];
    if (!uses_winograd())
      multiply_tile<kMaxRows>(tile_at(tile), count, groups_, readers, sums[0], kPanel);
    else if constexpr (kWinograd && kPlain)
      winograd_tile(tile_at(tile), count, groups_, readers,
                    {corrections_ + tile * kTileRows, corrections}, sums[0]);
    finish(panel, first_row, count, sums);
  }

  ALWAYS_INLINE void prefetch_output(int panel, size_t row) const {
    const size_t at = row * matrix_.outputs + panel * (matrix_.gated ? kStrip : kPanel);
    prefetch(out_ + at, matrix_.gated ? 1 : 2);
    if (residual_) prefetch(residual_ + at, 2);
  }

  void finish(int panel, size_t first_row, int count, const float (*sums)[kPanel]) const {
    const int width = matrix_.outputs;
    const float* scales = matrix_.scales + panel * kPanel;
    const float* biases = matrix_.biases + panel * kPanel;
    for (size_t row = first_row; row < first_row + count; row++, sums++) {
      float* out = out_ + row * width;
      const float row_scale = scales_[row];
      const auto scaled = [&](int i) {
        return multiply_add(load(*sums + i), load(scales + i) * row_scale, load(biases + i));
      };
      if (matrix_.gated) {
        for (int i = 0; i < kStrip; i += kLanes)
          store_within(out, panel * kStrip + i, width, activate(scaled(i)) * scaled(kStrip + i));
        continue;
      }
      for (int i = 0; i < kPanel; i += kLanes) {
        Floats value = scaled(i);
        if (residual_) value += load_within(residual_ + row * width, panel * kPanel + i, width);
        store_within(out, panel * kPanel + i, width, value);
      }
    }
  }

  ALWAYS_INLINE Floats activate(Floats x) const {
    if (gate_ == Gate::kSilu) return times_sigmoid(x, x);
    constexpr float kSlope = 1.59576912f;  // 2 sqrt(2 / pi), as (1 + tanh(y)) / 2 is sigmoid(2y).
    return times_sigmoid(x, x * multiply_add(x * x, splat(0.044715f * kSlope), splat(kSlope)));
  }

  const Matrix& matrix_;
  const Norm norm_;
  const Gate gate_;
  const float* const input_;
  const float* const residual_;
  float* const out_;
  const int rows_, groups_, tile_count_;
  const int tile_rows_;  // Tiles are equally tall, so that each has the same time to prefetch.
  int first_tile_ = 0, first_task_ = 0;  // Among those of all the multiplies that run together.
  const Linear* encoder_ = nullptr;
  const int* picked_ = nullptr;
  Element* tiles_ = nullptr;
  float* scales_ = nullptr;
  uint32_t* corrections_ = nullptr;
};
