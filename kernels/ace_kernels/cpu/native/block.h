// Attention of one tile of queries over one block of a sequence's pages.
//
// Blocks start at fixed positions and each has a softmax of its own, so a query's result for a
// block is the same whoever computes it, and whichever queries share its tile.
#pragma once

#include <limits>
#include <utility>

#include "prefetch.h"

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A softmax over some of the tokens. Its weighted values, not yet divided by `total`, lie beside
// it.
struct Softmax {
  float peak = -kInfinity;  // The largest score, in base 2. Weights are relative to it.
  float total = 0;
  float value_scale = 1;
};

// Reads a strip of keys, whose groups follow each other in one page.
struct KeyReader {
  static constexpr int kTerms = kGroup;

  const Element* next;
  KVPrefetcher* prefetcher;

  ALWAYS_INLINE void advance() {
    next += kStripGroup;
    prefetcher->fetch();
  }

  ALWAYS_INLINE Sums words(int k, int column) const {
    return load<Sums>(next - kStripGroup + strip_index(k, column));
  }
};

// Reads a strip of values, which has one group in each page.
struct ValueReader {
  static constexpr int kTerms = kPageTokens;

  const Element* const* pages;
  KVPrefetcher* prefetcher;
  int offset;
  const Element* group = nullptr;

  ALWAYS_INLINE void advance() {
    group = *pages++ + offset;
    prefetcher->fetch();
  }

  ALWAYS_INLINE Sums words(int k, int column) const {
    return load<Sums>(group + strip_index(k, column));
  }
};

class Block {
 public:
  Block(const BlockPages& block, Range tokens, KVPrefetcher& prefetcher)
      : prefetcher_(&prefetcher), dim_(block.pages[0].head_dim) {
    for (int i = 0; i < kBlockPages; i++) {
      const Page& page = block.pages[i];
      keys_[i] = page.keys();
      values_[i] = page.values();
      std::memcpy(key_scales_ + i * kPageTokens, page.key_scales(), sizeof(float[kPageTokens]));
      std::memcpy(value_scales_ + i * kPageTokens, page.value_scales(), sizeof(float[kPageTokens]));
    }
    if (!kFixedPoint) hide_stale_values(tokens);
  }

  // Query i sees the tokens of visible[i], which is not empty. Its weighted values go to
  // values[i * Page::value_columns].
  void attend(const Element* queries, const float* query_scales, const Range* visible, int rows,
              Softmax* softmaxes, float* values) {
    Range pages = {kBlockPages, 0};
    for (int i = 0; i < rows; i++)
      pages = {std::min(pages.first, visible[i].first / kPageTokens),
               std::max(pages.end, ceil_div(visible[i].end, kPageTokens))};

    alignas(kCacheLine) float scores[kTileRows][kBlockTokens];
    alignas(kCacheLine) Element weights[kBlockPages * kTileGroup];
    score(queries, rows, pages, scores[0]);
    if (std::exchange(first_tile_, false)) prefetcher_->fetch_scales();  // Memory is idle just now.
    for (int i = 0; i < rows; i++)
      softmaxes[i].peak = scale(scores[i], visible[i]) * query_scales[i];
    for (int i = 0; i < rows; i++)
      exponentiate(scores[i], visible[i], query_scales[i], softmaxes[i]);
    for (int i = 0; i < rows; i++)
      encode(scores[i], visible[i], pages, softmaxes[i].value_scale, weights + i * kGroup);
    sum_values(weights, rows, pages, values);
    prefetcher_->next_tile();
  }

 private:
  // A weight of zero does not cancel a stale NaN, so the edge pages are read from clean copies.
  void hide_stale_values(Range tokens) {
    static thread_local Scratch<Element> scratch;
    const int size = Page::value_columns(dim_) * kPageTokens;
    Element* copy = scratch.reserve(2 * size);
    for (const int page : {tokens.first / kPageTokens, (tokens.end - 1) / kPageTokens}) {
      const int start = page * kPageTokens;
      const Range kept = {std::max(tokens.first - start, 0),
                          std::min(tokens.end - start, kPageTokens)};
      if (kept.size() == kPageTokens) continue;
      std::fill_n(copy, size, 0);
      for (int at = kept.first * kStrip; at < size; at += kStripGroup)
        std::copy_n(values_[page] + at, kept.size() * kStrip, copy + at);
      values_[page] = copy;
      copy += size;
    }
  }

  ALWAYS_INLINE void score(const Element* queries, int rows, Range pages, float* scores) const {
    for (int page = pages.first / 2 * 2; page < pages.end; page += 2) {
      const KeyReader readers[] = {{keys_[page], prefetcher_}, {keys_[page + 1], prefetcher_}};
      multiply_tile(queries, rows, ceil_div(dim_, kGroup), readers, scores + page * kPageTokens,
                    kBlockTokens);
    }
  }

  ALWAYS_INLINE void sum_values(const Element* weights, int rows, Range pages,
                                float* values) const {
    const auto reader = [&](int column) {
      return ValueReader{values_ + pages.first, prefetcher_, column * kPageTokens};
    };
    for (int column = 0; column < dim_; column += kPanel) {
      const ValueReader readers[] = {reader(column), reader(column + kStrip)};
      multiply_tile(weights + pages.first * kTileGroup, rows, pages.size(), readers,
                    values + column, Page::value_columns(dim_));
    }
  }

  // Applies the keys' scales, and returns the largest score.
  ALWAYS_INLINE float scale(float* scores, Range tokens) const {
    Floats peak = splat(-kInfinity);
    const auto body = [&](int i, auto mask) {
      const Floats score = load(scores + i) * load(key_scales_ + i);
      store(scores + i, score);
      peak = maximum(peak, mask(score, -kInfinity));
    };
    for_each_vector(tokens, body);
    return maximum_of(peak);
  }

  // Turns scores into weights that include the values' scales.
  ALWAYS_INLINE void exponentiate(float* scores, Range tokens, float query_scale,
                                  Softmax& softmax) const {
    Floats total = {}, squares = {};
    const Floats factor = splat(query_scale), offset = splat(-softmax.peak);
    const auto body = [&](int i, auto mask) {
      const Floats power = power_of_two(multiply_add(load(scores + i), factor, offset));
      const Floats weight = mask(power * load(value_scales_ + i), 0);
      total += mask(power, 0);
      squares = multiply_add(weight, weight, squares);
      store(scores + i, weight);
    };
    for_each_vector(tokens, body);
    softmax.total = sum_of(total);
    softmax.value_scale =
        kFixedPoint ? std::max(std::sqrt(sum_of(squares)) / kLargestElement, kSmallestScale) : 1;
  }

  static ALWAYS_INLINE void encode(float* weights, Range tokens, Range pages, float scale,
                                   Element* to) {
    for (int i = pages.first * kPageTokens; i + kLanes <= tokens.first; i += kLanes)
      store(weights + i, Floats{});
    for (int i = round_up(tokens.end, kLanes); i < pages.end * kPageTokens; i += kLanes)
      store(weights + i, Floats{});
    const float inverse = 1 / scale;
    for (int page = pages.first; page < pages.end; page++)
      store_group(to + page * kTileGroup, weights + page * kPageTokens, inverse);
  }

  // Calls body(index, mask), where mask(vector, filler) hides the lanes outside `tokens`.
  template <class Body>
  static ALWAYS_INLINE void for_each_vector(Range tokens, const Body& body) {
    const auto edge = [&](int i) __attribute__((always_inline)) {
      body(i, [&](Floats value, float filler) {
        return keep_between(value, tokens.first - i, tokens.end - i, filler);
      });
    };
    int i = round_up(tokens.first, kLanes);
    if (i > tokens.first) edge(i - kLanes);
#pragma GCC unroll 2
    for (; i + kLanes <= tokens.end; i += kLanes)
      body(i, [](Floats value, float) { return value; });
    if (i < tokens.end) edge(i);
  }

  alignas(kCacheLine) float key_scales_[kBlockTokens];
  alignas(kCacheLine) float value_scales_[kBlockTokens];
  const Element* keys_[kBlockPages];
  const Element* values_[kBlockPages];
  KVPrefetcher* prefetcher_;
  int dim_;
  bool first_tile_ = true;
};
