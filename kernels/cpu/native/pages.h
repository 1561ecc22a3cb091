// The layout of a KV page, and the operation that rotates keys and writes them to one.
#pragma once

#include "abi.h"
#include "threads.h"
#include "tile.h"

constexpr int kPageTokens = 16;
static_assert(kPageTokens == kStrip && kPageTokens == kGroup);

// Attention sums the values of at most kBlockTokens at a time. With elements this small, their
// L2 norm is under 2^16, which leaves 2^15 for that of the probabilities.
constexpr int kBlockTokens = 256;
constexpr float kLargestValue = 4095;

// One head's page: the keys' scales, the values' scales, the keys as a strip whose columns are
// tokens, and the values as strips whose columns are dimensions. page_bytes in backend.py agrees.
struct Page {
  char* start;
  int key_groups;

  float* key_scales() const { return reinterpret_cast<float*>(start); }
  float* value_scales() const { return key_scales() + kPageTokens; }
  Element* keys() const { return reinterpret_cast<Element*>(value_scales() + kPageTokens); }
  Element* values() const { return keys() + key_groups * kStripGroup; }
};

inline Page page_of(const Pool& pool, size_t page, int layer, int kv_head) {
  const int key_groups = ceil_div(pool.head_dim, kGroup);
  const size_t elements = key_groups * kStripGroup + round_up(pool.head_dim, kPanel) * kPageTokens;
  const size_t bytes = 2 * kPageTokens * sizeof(float) + elements * sizeof(Element);
  return {pool.storage + ((page * pool.layers + layer) * pool.kv_heads + kv_head) * bytes,
          key_groups};
}

// Each row of `out` is the cosines and then the sines of its position's angles.
inline void compute_angles(Threads& threads, const Batch& batch, const float* frequencies,
                           int width, float* out) {
  threads.for_each(batch.rows, [&](size_t row) {
    for (int i = 0; i < width / 2; i++) {
      const float angle = batch.positions[row] * frequencies[i];
      out[row * width + i] = std::cos(angle);
      out[row * width + width / 2 + i] = std::sin(angle);
    }
  });
}

struct RotateAndStore {
  const Batch& batch;
  const Pool& pool;
  int layer;
  const float* qkv;
  const float* angles;
  float* queries;

  // Tokens of a page share cache lines, so threads divide the heads before the rows.
  void run(Threads& threads) const {
    const int runs = ceil_div(batch.rows, kPageTokens);
    threads.for_each(pool.kv_heads * runs, [&](int task) {
      const int first = task % runs * kPageTokens;
      for (int row = first; row < std::min(batch.rows, first + kPageTokens); row++)
        store_head(row, task / runs);
    });
  }

 private:
  void rotate(const float* head, size_t row, float* out) const {
    const int half = pool.head_dim / 2;
    const float* cosines = angles + row * pool.head_dim;
    for (int i = 0; i < half; i += kLanes) {
      const Floats cos = load_within(cosines, i, half), sin = load_within(cosines + half, i, half);
      const Floats low = load_within(head, i, half), high = load_within(head + half, i, half);
      store_within(out, i, half, low * cos - high * sin);
      store_within(out + half, i, half, high * cos + low * sin);
    }
  }

  void store_head(size_t row, int kv_head) const {
    const int dim = pool.head_dim, sharing = pool.heads / pool.kv_heads;
    const float* heads = qkv + row * (pool.heads + 2 * pool.kv_heads) * dim;
    for (int head = kv_head * sharing; head < (kv_head + 1) * sharing; head++)
      rotate(heads + head * dim, row, queries + (row * pool.heads + head) * dim);

    static thread_local Scratch<float> key_scratch;
    static thread_local Scratch<Element> encoded_scratch;
    float* key = key_scratch.reserve(dim);
    Element* encoded = encoded_scratch.reserve(round_up(dim, kGroup));
    const int position = batch.positions[row], slot = position % kPageTokens;
    const Page page = page_of(pool, batch.pages_of(row)[position / kPageTokens], layer, kv_head);

    rotate(heads + (pool.heads + kv_head) * dim, row, key);
    page.key_scales()[slot] = encode_row(key, dim, encoded, kGroup);
    store_column(page.keys(), slot, encoded, round_up(dim, kGroup));

    const float* value = heads + (pool.heads + pool.kv_heads + kv_head) * dim;
    page.value_scales()[slot] = encode_row(value, dim, encoded, kGroup, kLargestValue);
    for (int first = 0; first < dim; first += kStrip) {
      Element* term = page.values() + first / kStrip * kStripGroup + strip_index(slot, 0);
      for (int column = 0; column < kStrip; column++)
        term[column * kWordElements] = encoded[first + column];
    }
  }
};
