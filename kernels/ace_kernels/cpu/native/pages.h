// The layout of a KV page, and how one token's part of it is copied out and in.
#pragma once

#include "abi.h"
#include "tile.h"

constexpr int kPageTokens = 16;
static_assert(kPageTokens == kStrip && kPageTokens == kGroup);

// Attention sums the values of at most kBlockTokens at a time. With elements this small, their
// L2 norm is under 2^16, which leaves 2^15 for that of the probabilities.
constexpr int kBlockTokens = 256;
constexpr int kBlockPages = kBlockTokens / kPageTokens;
constexpr float kLargestValue = 4095;

// One head's page: the keys' scales, the values' scales, the keys as a strip whose columns are
// tokens, and the values as strips whose columns are dimensions. page_bytes in pools.py agrees.
struct Page {
  char* start;
  int head_dim;

  static int key_terms(int head_dim) { return round_up(head_dim, kGroup); }
  static int value_columns(int head_dim) { return round_up(head_dim, kPanel); }
  static size_t token_bytes(int head_dim) {
    return 2 * sizeof(float) + (key_terms(head_dim) + value_columns(head_dim)) * sizeof(Element);
  }

  float* key_scales() const { return reinterpret_cast<float*>(start); }
  float* value_scales() const { return key_scales() + kPageTokens; }
  Element* keys() const { return reinterpret_cast<Element*>(value_scales() + kPageTokens); }
  Element* values() const { return keys() + key_terms(head_dim) * kPageTokens; }

  // Calls visit(element, dimension) along one token's value.
  template <class Visit>
  ALWAYS_INLINE void for_each_value(int token, int dimensions, const Visit& visit) const {
    Element* term = values() + strip_index(token, 0);
    for (int first = 0; first < dimensions; first += kStrip, term += kStripGroup)
#pragma GCC unroll 16
      for (int column = 0; column < kStrip; column++)
        visit(term[column * kWordElements], first + column);
  }
};

inline Page page_of(const KVPool& pool, size_t page, int layer, int kv_head) {
  const size_t index = (page * pool.layers + layer) * pool.kv_heads + kv_head;
  return {pool.storage + index * kPageTokens * Page::token_bytes(pool.head_dim), pool.head_dim};
}

// Copies between slots and rows. A row has, for each layer and head: both scales, key, value.
template <bool kToPool>
void copy_slots(const KVPool& pool, const int64_t* slots, size_t count, char* rows) {
  const auto copy = [](void* in_pool, char* in_row, size_t bytes) {
    std::memcpy(kToPool ? in_pool : in_row, kToPool ? in_row : in_pool, bytes);
  };
  const int dim = pool.head_dim, heads = pool.layers * pool.kv_heads;
  // Tokens of a page share cache lines, so a page's worth of them goes head by head.
  for (size_t first = 0; first < count; first += kPageTokens)
    for (int head = 0; head < heads; head++)
      for (size_t i = first; i < std::min(count, first + kPageTokens); i++) {
        const Page page =
            page_of(pool, slots[i] / kPageTokens, head / pool.kv_heads, head % pool.kv_heads);
        const int token = slots[i] % kPageTokens;
        char* at = rows + (i * heads + head) * Page::token_bytes(dim);
        copy(page.key_scales() + token, at, sizeof(float));
        copy(page.value_scales() + token, at + sizeof(float), sizeof(float));
        at += 2 * sizeof(float);
        for (int k = 0; k < Page::key_terms(dim); k += kWordElements, at += 4)
          copy(page.keys() + strip_index(k, token), at, 4);
        page.for_each_value(token, Page::value_columns(dim), [&](Element& element, int dimension) {
          copy(&element, at + dimension * sizeof element, sizeof element);
        });
      }
}
