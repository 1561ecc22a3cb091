// Rotary angles, and the operation that norms and rotates heads and writes KV to its page.
#pragma once

#include "norm.h"
#include "pages.h"
#include "threads.h"

// The cosines and then the sines of a position's angles.
inline void compute_angles(int position, const float* frequencies, int width, float* out) {
  for (int i = 0; i < width / 2; i++) {
    const float angle = position * frequencies[i];
    out[i] = std::cos(angle);
    out[width / 2 + i] = std::sin(angle);
  }
}

struct RotateAndStore {
  const Batch& batch;
  const KVPool& pool;
  const AttentionLayer& attention;
  const float* qkv;
  const float* angles;  // Null for no rotation.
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
  void norm_and_rotate(const float* head, const Norm& norm, size_t row, float* out) const {
    const int dim = pool.head_dim, half = dim / 2;
    if (norm.weight) {
      normalize(head, dim, norm, nullptr, out);
      head = out;
    }
    if (!angles) {
      std::memmove(out, head, dim * sizeof(float));
      return;
    }
    const float* cosines = angles + row * dim;
    for (int i = 0; i < half; i += kLanes) {
      const Floats cos = load_within(cosines, i, half), sin = load_within(cosines + half, i, half);
      const Floats low = load_within(head, i, half), high = load_within(head + half, i, half);
      store_within(out, i, half, low * cos - high * sin);
      store_within(out + half, i, half, high * cos + low * sin);
    }
  }

  void store_head(size_t row, int kv_head) const {
    const int dim = pool.head_dim, q_per_kv = pool.heads / pool.kv_heads;
    const float* heads = qkv + row * (pool.heads + 2 * pool.kv_heads) * dim;
    for (int head = kv_head * q_per_kv; head < (kv_head + 1) * q_per_kv; head++)
      norm_and_rotate(heads + head * dim, attention.query_norm, row,
                      queries + (row * pool.heads + head) * dim);

    static thread_local Scratch<float> key_scratch;
    static thread_local Scratch<Element> encoded_scratch;
    float* key = key_scratch.reserve(dim);
    Element* encoded = encoded_scratch.reserve(Page::key_terms(dim));
    const int position = batch.positions[row], token = position % kPageTokens;
    const int32_t* pages = pool.pages_of(batch.sequences[row]);
    const Page page = page_of(pool, pages[position / kPageTokens], attention.layer, kv_head);

    norm_and_rotate(heads + (pool.heads + kv_head) * dim, attention.key_norm, row, key);
    page.key_scales()[token] = encode_row(key, dim, encoded, kGroup);
    store_column(page.keys(), token, encoded, Page::key_terms(dim));

    const float* value = heads + (pool.heads + pool.kv_heads + kv_head) * dim;
    page.value_scales()[token] = encode_row(value, dim, encoded, kGroup, kLargestValue);
    page.for_each_value(token, dim, [&](Element& element, int i) { element = encoded[i]; });
  }
};
