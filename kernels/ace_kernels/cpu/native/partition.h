// How a batch's attention divides into pieces. It is the same for every layer and KV head.
//
// A query is one head of one row. A bundle is queries that read blocks together: part of a long
// chunk, or short chunks whose sequences share a prefix. A piece is one read of one block.
#pragma once

#include <vector>

#include "pages.h"

constexpr int kBundleQueries = 192;

// Tokens or queries from `first` to before `end`.
struct Range {
  int first, end;

  int size() const { return end - first; }
};

// The tokens of a block that a position attends to. There may be none.
inline Range visible_tokens(int position, int window, int block) {
  const int end = position + 1 - block * kBlockTokens;
  return {end > window ? end - window : 0, std::min(end, kBlockTokens)};
}

struct Partition {
  struct Query {
    int row, head, position;  // `head` counts among those that share a KV head.
  };

  struct Piece {
    const int32_t* pages;
    int block;
    Range tokens;  // All that its queries see.
    Range queries;
    size_t first_result;  // How many queries the earlier pieces have.
  };

  // Each of its queries meets its blocks in ascending order.
  struct Bundle {
    Range queries, pieces;
  };

  std::vector<Query> queries;
  std::vector<Piece> pieces;
  std::vector<Bundle> bundles;
  size_t results = 0;

  Partition(const Batch& batch, const KVPool& pool) : window_(pool.window) {
    std::vector<Run> bundle;
    for (const Run& run : make_runs(batch, pool)) {
      if (!bundle.empty() && (run.queries.end - bundle[0].queries.first > kBundleQueries ||
                              !share_any_block(bundle.back(), run))) {
        add_bundle(bundle);
        bundle.clear();
      }
      bundle.push_back(run);
    }
    add_bundle(bundle);
  }

 private:
  // Queries of one sequence, no more than fit a bundle, and the positions that they attend to.
  struct Run {
    const int32_t* pages;
    Range queries, seen;
  };

  // Sorting the sequences by their pages brings those with a common prefix together.
  std::vector<Run> make_runs(const Batch& batch, const KVPool& pool) {
    std::vector<Range> chunks;
    for (int row = 0; row < batch.rows; row = chunks.back().end)
      chunks.push_back({row, batch.end_of_sequence(row)});
    const auto pages_of = [&](Range chunk) { return pool.pages_of(batch.sequences[chunk.first]); };
    std::sort(chunks.begin(), chunks.end(), [&](Range a, Range b) {
      return std::lexicographical_compare(pages_of(a), pages_of(a) + pool.table_width, pages_of(b),
                                          pages_of(b) + pool.table_width);
    });

    std::vector<Run> runs;
    for (const Range chunk : chunks) {
      const int start = queries.size();
      for (int row = chunk.first; row < chunk.end; row++)
        for (int head = 0; head < pool.heads / pool.kv_heads; head++)
          queries.push_back({row, head, batch.positions[row]});
      for (int first = start, all = queries.size(); first < all; first += kBundleQueries) {
        const int end = std::min(all, first + kBundleQueries);
        const int oldest = std::max(queries[first].position - window_ + 1, 0);
        runs.push_back({pages_of(chunk), {first, end}, {oldest, queries[end - 1].position + 1}});
      }
    }
    return runs;
  }

  static bool share_block(const Run& a, const Run& b, int block) {
    const int32_t* pages = a.pages + block * kBlockPages;
    return std::max(a.seen.first, b.seen.first) <= block * kBlockTokens &&
           std::min(a.seen.end, b.seen.end) >= (block + 1) * kBlockTokens &&
           std::equal(pages, pages + kBlockPages, b.pages + block * kBlockPages);
  }

  // What two sequences share is a prefix, so the first block that both see whole decides.
  static bool share_any_block(const Run& a, const Run& b) {
    return share_block(a, b, ceil_div(std::max(a.seen.first, b.seen.first), kBlockTokens));
  }

  void add_bundle(const std::vector<Run>& runs) {
    Range seen = runs[0].seen;
    for (const Run& run : runs)
      seen = {std::min(seen.first, run.seen.first), std::max(seen.end, run.seen.end)};
    const int first_piece = pieces.size();
    for (int block = seen.first / kBlockTokens; block * kBlockTokens < seen.end; block++)
      for (size_t i = 0; i < runs.size(); i++)
        add_piece(runs[i], block, i > 0 && share_block(runs[i - 1], runs[i], block));
    bundles.push_back({{runs[0].queries.first, runs.back().queries.end},
                       {first_piece, static_cast<int>(pieces.size())}});
  }

  void add_piece(const Run& run, int block, bool shared_with_last) {
    const auto seen_by = [&](int q) { return visible_tokens(queries[q].position, window_, block); };
    Range readers = run.queries;
    while (readers.size() && seen_by(readers.first).size() <= 0) readers.first++;
    while (readers.size() && seen_by(readers.end - 1).size() <= 0) readers.end--;
    if (!readers.size()) return;
    if (shared_with_last && pieces.back().queries.end == readers.first) {
      pieces.back().queries.end = readers.end;
    } else {
      const Range tokens = {seen_by(readers.first).first, seen_by(readers.end - 1).end};
      pieces.push_back({run.pages + block * kBlockPages, block, tokens, readers, results});
    }
    results += readers.size();
  }

  int window_;
};
