// Paged causal attention for a whole batch: how it divides into tasks, and how blocks combine.
#pragma once

#include <vector>

#include "block.h"

struct Attention {
  const Batch& batch;
  const Pool& pool;
  int layer;
  const float* queries;
  float* out;

  void run(Threads& threads, Scratch<Softmax>& softmax_scratch,
           Scratch<float>& value_scratch) const {
    const std::vector<Bundle> bundles = make_bundles();
    const int count = static_cast<int>(bundles.size());
    std::vector<Piece> pieces;
    std::vector<size_t> first_results;
    size_t results = 0;
    for (const Bundle& bundle : bundles) {
      first_results.push_back(results);
      for (int block = 0; block < bundle.blocks; block++, results += bundle.queries)
        pieces.push_back({&bundle, block, results});
    }
    if (count >= kBundlesPerThread * threads.count() || results * stride() > kMostSplitFloats)
      return threads.for_each(count, [&](int i) { attend_whole(bundles[i]); });

    // Too few bundles to share out evenly, as in decode or a short turn on a long prefix. Each
    // block becomes a task, and the results combine in the same order, so to the same bits.
    Softmax* softmaxes = softmax_scratch.reserve(results);
    float* values = value_scratch.reserve(results * stride());
    threads.for_each(static_cast<int>(pieces.size()), [&](int i) {
      const auto [bundle, block, at] = pieces[i];
      attend_block(*bundle, encode(*bundle), block, softmaxes + at, values + at * stride());
    });
    threads.for_each(count, [&](int i) {
      Totals totals(bundles[i].queries, stride());
      size_t at = first_results[i];
      for (int block = 0; block < bundles[i].blocks; block++, at += bundles[i].queries)
        totals.add(softmaxes + at, values + at * stride());
      finish(bundles[i], totals);
    });
  }

 private:
  static constexpr int kBundleQueries = 192;
  static constexpr int kBundlesPerThread = 4;
  static constexpr size_t kMostSplitFloats = 16 << 20;

  // Consecutive queries of one sequence that share a KV head, and so read each block together.
  // They count through a row's heads first, then through the rows.
  struct Bundle {
    int kv_head, first_query, queries, blocks;
  };

  // One bundle over one block.
  struct Piece {
    const Bundle* bundle;
    int block;
    size_t first_result;
  };

  struct Encoded {
    const Element* tiles;
    float scales[kBundleQueries];
  };

  // Each query's softmax over the blocks so far.
  struct Totals {
    Softmax softmaxes[kBundleQueries];
    float* values;
    int queries, stride;

    Totals(int queries, int stride) : queries(queries), stride(stride) {
      static thread_local Scratch<float> scratch;
      values = scratch.reserve(queries * stride);
      std::fill_n(values, queries * stride, 0);
    }

    void add(const Softmax* parts, const float* part_values) {
      for (int q = 0; q < queries; q++) {
        Softmax& all = softmaxes[q];
        const Softmax& part = parts[q];
        if (part.total == 0) continue;
        const float ratio = power_of_two(splat(-std::abs(all.peak - part.peak)))[0];
        const float ratios[] = {1, ratio};  // Indexed, since a branch here would be a coin toss.
        const float keep = ratios[part.peak > all.peak], take = ratios[part.peak <= all.peak];
        all.peak = std::max(all.peak, part.peak);
        all.total = all.total * keep + part.total * take;
        const Floats factor = splat(take * part.value_scale);
        for (int i = q * stride; i < (q + 1) * stride; i += kLanes)
          store(values + i, multiply_add(load(part_values + i), factor, load(values + i) * keep));
      }
    }
  };

  int sharing() const { return pool.heads / pool.kv_heads; }
  int stride() const { return round_up(pool.head_dim, kPanel); }
  int groups() const { return ceil_div(pool.head_dim, kGroup); }
  int row_of(const Bundle& bundle, int q) const { return (bundle.first_query + q) / sharing(); }

  size_t offset_of(const Bundle& bundle, int q) const {
    const size_t head = bundle.kv_head * sharing() + (bundle.first_query + q) % sharing();
    return (size_t{1} * row_of(bundle, q) * pool.heads + head) * pool.head_dim;
  }

  std::vector<Bundle> make_bundles() const {
    std::vector<Bundle> bundles;
    for (int first = 0, end = 0; first < batch.rows; first = end) {
      while (end < batch.rows && batch.sequences[end] == batch.sequences[first]) end++;
      for (int kv_head = 0; kv_head < pool.kv_heads; kv_head++)
        for (int q = first * sharing(); q < end * sharing(); q += kBundleQueries) {
          const int count = std::min(kBundleQueries, end * sharing() - q);
          const int last_position = batch.positions[(q + count - 1) / sharing()];
          bundles.push_back({kv_head, q, count, last_position / kBlockTokens + 1});
        }
    }
    return bundles;
  }

  Encoded encode(const Bundle& bundle) const {
    static thread_local Scratch<Element> scratch;
    Element* tiles = scratch.reserve(round_up(kBundleQueries, kTileRows) * groups() * kGroup);
    const float softmax_scale = kLog2E / std::sqrt(static_cast<float>(pool.head_dim));
    Encoded encoded;
    encoded.tiles = tiles;
    for (int q = 0; q < bundle.queries; q++)
      encoded.scales[q] = softmax_scale * encode_row(queries + offset_of(bundle, q), pool.head_dim,
                                                     tiles + tile_index(q, groups()), kTileGroup);
    return encoded;
  }

  // A query that lies before the block gets a softmax whose total is zero.
  void attend_block(const Bundle& bundle, const Encoded& encoded, int index, Softmax* softmaxes,
                    float* values) const {
    const auto visible_to = [&](int q) {
      return std::min(kBlockTokens, batch.positions[row_of(bundle, q)] + 1 - index * kBlockTokens);
    };
    const int32_t* pages = batch.pages_of(row_of(bundle, 0)) + index * kBlockPages;
    Block block(pool, layer, bundle.kv_head, pages, visible_to(bundle.queries - 1));
    for (int first = 0; first < bundle.queries; first += kTileRows) {
      const int rows = std::min(kTileRows, bundle.queries - first);
      int visible[kTileRows];
      for (int i = 0; i < rows; i++) visible[i] = std::max(visible_to(first + i), 1);
      block.attend(encoded.tiles + tile_index(first, groups()), encoded.scales + first, visible,
                   rows, softmaxes + first, values + first * stride());
    }
    for (int q = 0; visible_to(q) <= 0; q++) softmaxes[q].total = 0;
  }

  void attend_whole(const Bundle& bundle) const {
    static thread_local Scratch<float> scratch;
    float* values = scratch.reserve(bundle.queries * stride());
    Softmax softmaxes[kBundleQueries];
    const Encoded encoded = encode(bundle);
    Totals totals(bundle.queries, stride());
    for (int block = 0; block < bundle.blocks; block++) {
      attend_block(bundle, encoded, block, softmaxes, values);
      totals.add(softmaxes, values);
    }
    finish(bundle, totals);
  }

  void finish(const Bundle& bundle, const Totals& totals) const {
    for (int q = 0; q < bundle.queries; q++) {
      const float inverse = 1 / totals.softmaxes[q].total;
      float* head = out + offset_of(bundle, q);
      for (int i = 0; i < pool.head_dim; i += kLanes)
        store_within(head, i, pool.head_dim, load(totals.values + q * stride() + i) * inverse);
    }
  }
};
