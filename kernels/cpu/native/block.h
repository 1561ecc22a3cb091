// Attention of one tile of queries over one block of a sequence's pages.
//
// Blocks start at fixed positions and each has a softmax of its own, so a query's result for a
// block is the same whoever computes it, and whichever queries share its tile.
#pragma once

#include <limits>

#include "pages.h"

constexpr int kBlockPages = kBlockTokens / kPageTokens;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A softmax over some of the tokens. Its weighted values, not yet divided by `total`, lie beside
// it.
struct Softmax {
  float peak = -kInfinity;  // The largest score, in base 2. Weights are relative to it.
  float total = 0;
  float value_scale = 1;
};

class Block {
 public:
  // The block that starts at `pages`, of which the first `tokens` are written.
  Block(const Pool& pool, int layer, int kv_head, const int32_t* pages, int tokens)
      : dim_(pool.head_dim) {
    const int count = ceil_div(tokens, kPageTokens);
    for (int i = 0; i < kBlockPages + kPagesAhead; i++) {
      const Page page = page_of(pool, pages[std::min(i, count - 1)], layer, kv_head);
      keys_[i] = page.keys();
      if (i >= kBlockPages) continue;
      values_[i] = page.values();
      std::copy_n(page.key_scales(), kPageTokens, key_scales_ + i * kPageTokens);
      std::copy_n(page.value_scales(), kPageTokens, value_scales_ + i * kPageTokens);
    }
    if (!kFixedPoint && tokens % kPageTokens) {
      // A weight of zero does not cancel a stale NaN, so read a copy that has zeros there.
      static thread_local Scratch<Element> scratch;
      const int strips = round_up(dim_, kPanel) / kStrip;
      Element* copy = scratch.reserve(strips * kStripGroup);
      std::fill_n(copy, strips * kStripGroup, 0);
      for (int at = 0; at < strips * kStripGroup; at += kStripGroup)
        std::copy_n(values_[count - 1] + at, tokens % kPageTokens * kStrip, copy + at);
      values_[count - 1] = copy;
    }
  }

  // Query i sees the first visible[i] tokens: at least one, and no fewer than the query before.
  // Its weighted values go to values[i * round_up(head_dim, kPanel)].
  void attend(const Element* queries, const float* query_scales, const int* visible, int rows,
              Softmax* softmaxes, float* values) {
    alignas(kCacheLine) float scores[kTileRows][kBlockTokens];
    alignas(kCacheLine) Element weights[kBlockPages * kTileGroup];
    const int pages = ceil_div(visible[rows - 1], kPageTokens);

    // The block's first reader brings it in from memory: keys a little ahead, and the values.
    const int lines = cached_ ? 0 : kStripGroupLines;
    cached_ = true;
    for (int page = 0; page < pages; page += 2) {
      const auto locate = [this, page, lines](int strip, int group) {
        prefetch(keys_[page + strip + kPagesAhead] + group * kStripGroup, lines);
        prefetch(values_[page + strip] + group * kStripGroup, lines);
        return keys_[page + strip] + group * kStripGroup;
      };
      multiply_tile(queries, rows, ceil_div(dim_, kGroup), locate, scores[0] + page * kPageTokens,
                    kBlockTokens);
    }

    for (int i = 0; i < rows; i++)
      softmaxes[i].peak = scale(scores[i], visible[i]) * query_scales[i];
    for (int i = 0; i < rows; i++)
      exponentiate(scores[i], visible[i], query_scales[i], softmaxes[i]);
    for (int i = 0; i < rows; i++)
      encode(scores[i], visible[i], pages, softmaxes[i].value_scale, weights + i * kGroup);

    for (int first = 0; first < dim_; first += kPanel) {
      const auto locate = [this, first](int strip, int page) {
        return values_[page] + (first / kStrip + strip) * kStripGroup;
      };
      multiply_tile(weights, rows, pages, locate, values + first, round_up(dim_, kPanel));
    }
  }

 private:
  static constexpr int kPagesAhead = 2;

  // Applies the keys' scales, and returns the largest score.
  ALWAYS_INLINE float scale(float* scores, int count) const {
    Floats peak = splat(-kInfinity);
    const auto step = [&](int i, auto mask) {
      const Floats score = load(scores + i) * load(key_scales_ + i);
      store(scores + i, score);
      peak = maximum(peak, mask(score, -kInfinity));
    };
    for_each_vector(count, step);
    return maximum_of(peak);
  }

  // Turns scores into weights that include the values' scales.
  ALWAYS_INLINE void exponentiate(float* scores, int count, float query_scale,
                                  Softmax& softmax) const {
    Floats total = {}, squares = {};
    const Floats factor = splat(query_scale), offset = splat(-softmax.peak);
    const auto step = [&](int i, auto mask) {
      const Floats power = power_of_two(multiply_add(load(scores + i), factor, offset));
      const Floats weight = mask(power * load(value_scales_ + i), 0);
      total += mask(power, 0);
      squares = multiply_add(weight, weight, squares);
      store(scores + i, weight);
    };
    for_each_vector(count, step);
    softmax.total = sum_of(total);
    softmax.value_scale =
        kFixedPoint ? std::max(std::sqrt(sum_of(squares)) / kLargestElement, kSmallestScale) : 1;
  }

  static ALWAYS_INLINE void encode(float* weights, int count, int pages, float scale, Element* to) {
    for (int i = round_up(count, kLanes); i < pages * kPageTokens; i += kLanes)
      store(weights + i, Floats{});
    const float inverse = 1 / scale;
    for (int page = 0; page < pages; page++)
      store_group(to + page * kTileGroup, weights + page * kPageTokens, inverse);
  }

  // Calls step(index, mask), where mask(vector, filler) hides the lanes at `count` and beyond.
  template <class Step>
  static ALWAYS_INLINE void for_each_vector(int count, const Step& step) {
    const int whole = count / kLanes * kLanes;
#pragma GCC unroll 2
    for (int i = 0; i < whole; i += kLanes) step(i, [](Floats value, float) { return value; });
    if (whole < count)
      step(whole,
           [&](Floats value, float filler) { return keep_first(value, count - whole, filler); });
  }

  alignas(kCacheLine) float key_scales_[kBlockTokens];
  alignas(kCacheLine) float value_scales_[kBlockTokens];
  const Element* keys_[kBlockPages + kPagesAhead];
  const Element* values_[kBlockPages];
  int dim_;
  bool cached_ = false;
};
