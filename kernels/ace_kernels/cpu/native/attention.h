// Paged causal attention for a whole batch: how threads share its pieces, and how blocks combine.
#pragma once

#include "block.h"
#include "threads.h"

struct Attention {
  const Partition& partition;
  const KVPool& pool;
  const AttentionLayer& attention;
  const float* queries;
  float* out;

  void run(Threads& threads, Scratch<Softmax>& softmax_scratch,
           Scratch<float>& value_scratch) const {
    const int bundles = partition.bundles.size(), count = bundles * pool.kv_heads;
    const size_t results = partition.results * pool.kv_heads;
    if (count >= kBundlesPerThread * threads.count() || results * stride() > kMaxSplitFloats)
      return threads.for_each(
          count, [&](int i) { attend_whole(partition.bundles[i % bundles], i / bundles); });

    // Too few bundles to share out evenly, as in decode or a short turn on a long prefix. Threads
    // divide the pieces, and the results combine in the same order, so to the same bits.
    Softmax* softmaxes = softmax_scratch.reserve(results);
    float* values = value_scratch.reserve(results * stride());
    const auto result_of = [&](int piece, int kv_head) {
      const size_t at = kv_head * partition.results + partition.pieces[piece].first_result;
      return Results{softmaxes + at, values + at * stride()};
    };
    const int parts = ceil_div(kPartsPerThread * threads.count(), count);
    threads.for_each(count * parts, [&](int task) {
      const Partition::Bundle& bundle = partition.bundles[task / parts % bundles];
      const int kv_head = task / parts / bundles;
      const auto cut = [&](int part) {
        return bundle.pieces.first + bundle.pieces.size() * part / parts;
      };
      const Range pieces = {cut(task % parts), cut(task % parts + 1)};
      if (!pieces.size()) return;
      const Encoded encoded = encode(bundle, kv_head);
      for (int piece = pieces.first; piece < pieces.end; piece++)
        attend_piece(encoded, piece, kv_head, result_of(piece, kv_head));
    });
    threads.for_each(count, [&](int i) {
      const Partition::Bundle& bundle = partition.bundles[i % bundles];
      Totals totals(bundle.queries, stride());
      for (int piece = bundle.pieces.first; piece < bundle.pieces.end; piece++)
        totals.add(partition.pieces[piece].queries, result_of(piece, i / bundles));
      finish(totals, i / bundles);
    });
  }

 private:
  static constexpr int kBundlesPerThread = 4;
  static constexpr int kPartsPerThread = 12;
  static constexpr size_t kMaxSplitFloats = 16 << 20;

  // A bundle's queries, from `first_query`.
  struct Encoded {
    int first_query;
    const Element* tiles;
    float scales[kBundleQueries];
  };

  // The partial results of a piece's queries.
  struct Results {
    Softmax* softmaxes;
    float* values;
  };

  // The online softmax of each of a bundle's queries, over the blocks so far.
  struct Totals {
    Softmax softmaxes[kBundleQueries];
    float* values;
    Range queries;
    int stride;

    Totals(Range queries, int stride) : queries(queries), stride(stride) {
      static thread_local Scratch<float> scratch;
      values = scratch.reserve(queries.size() * stride);
      std::fill_n(values, queries.size() * stride, 0);
    }

    void add(Range readers, Results results) {
      const int first = readers.first - queries.first, count = readers.size();
      alignas(kCacheLine) float gaps[kBundleQueries];
      for (int q = 0; q < count; q++)
        gaps[q] = -std::abs(softmaxes[first + q].peak - results.softmaxes[q].peak);
      for (int q = 0; q < count; q += kLanes)
        store(gaps + q, power_of_two(load_within(gaps, q, count)));
      for (int q = 0; q < count; q++) {
        const int index = first + q;
        Softmax& all = softmaxes[index];
        const Softmax& part = results.softmaxes[q];
        const float ratios[] = {1, gaps[q]};  // Indexed, since a branch here is unpredictable.
        const float keep = ratios[part.peak > all.peak], take = ratios[part.peak <= all.peak];
        all.peak = std::max(all.peak, part.peak);
        all.total = all.total * keep + part.total * take;
        const Floats factor = splat(take * part.value_scale);
        const float* added = results.values + q * stride;
        float* sums = values + index * stride;
        for (int i = 0, end = stride; i < end; i += kLanes)
          store(sums + i, multiply_add(load(added + i), factor, load(sums + i) * keep));
      }
    }
  };

  int stride() const { return Page::value_columns(pool.head_dim); }
  int groups() const { return ceil_div(pool.head_dim, kGroup); }

  size_t offset_of(int q, int kv_head) const {
    const Partition::Query& query = partition.queries[q];
    const size_t head = kv_head * (pool.heads / pool.kv_heads) + query.head;
    return (size_t{1} * query.row * pool.heads + head) * pool.head_dim;
  }

  Encoded encode(const Partition::Bundle& bundle, int kv_head) const {
    static thread_local Scratch<Element> scratch;
    Element* tiles = scratch.reserve(round_up(kBundleQueries, kTileRows) * groups() * kGroup);
    Encoded encoded;
    encoded.first_query = bundle.queries.first;
    encoded.tiles = tiles;
    for (int i = 0; i < bundle.queries.size(); i++) {
      const float* query = queries + offset_of(bundle.queries.first + i, kv_head);
      Element* to = tiles + tile_index(i, groups());
      encoded.scales[i] =
          kLog2E * attention.scale * encode_row(query, pool.head_dim, to, kTileGroup);
    }
    return encoded;
  }

  void attend_piece(const Encoded& encoded, size_t index, int kv_head, Results results) const {
    const Partition::Piece& piece = partition.pieces[index];
    const BlockPages pages(pool, attention.layer, kv_head, piece);
    // Threads take consecutive tasks, so this is almost always what comes next.
    const size_t after = (index + 1) % partition.pieces.size();
    const int next_head = std::min(kv_head + (after == 0), pool.kv_heads - 1);
    const BlockPages next(pool, attention.layer, next_head, partition.pieces[after]);
    KVPrefetcher prefetcher(pages, next, ceil_div(piece.queries.size(), kTileRows));
    Block block(pages, piece.tokens, prefetcher);

    for (int q = piece.queries.first, rows; q < piece.queries.end; q += rows) {
      const int in_bundle = q - encoded.first_query, in_piece = q - piece.queries.first;
      rows = std::min(kTileRows - in_bundle % kTileRows, piece.queries.end - q);
      Range visible[kTileRows];
      for (int i = 0; i < rows; i++)
        visible[i] = visible_tokens(partition.queries[q + i].position, pool.window, piece.block);
      block.attend(encoded.tiles + tile_index(in_bundle, groups()), encoded.scales + in_bundle,
                   visible, rows, results.softmaxes + in_piece,
                   results.values + in_piece * stride());
    }
  }

  void attend_whole(const Partition::Bundle& bundle, int kv_head) const {
    static thread_local Scratch<float> scratch;
    Softmax softmaxes[kBundleQueries];
    const Results results = {softmaxes, scratch.reserve(bundle.queries.size() * stride())};
    const Encoded encoded = encode(bundle, kv_head);
    Totals totals(bundle.queries, stride());
    for (int piece = bundle.pieces.first; piece < bundle.pieces.end; piece++) {
      attend_piece(encoded, piece, kv_head, results);
      totals.add(partition.pieces[piece].queries, results);
    }
    finish(totals, kv_head);
  }

  void finish(const Totals& totals, int kv_head) const {
    for (int q = 0; q < totals.queries.size(); q++) {
      const float inverse = 1 / totals.softmaxes[q].total;
      float* head = out + offset_of(totals.queries.first + q, kv_head);
      for (int i = 0; i < pool.head_dim; i += kLanes)
        store_within(head, i, pool.head_dim, load(totals.values + q * stride() + i) * inverse);
    }
  }
};
