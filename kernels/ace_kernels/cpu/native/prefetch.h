// Prefetching for attention. Pages are scattered, so the hardware cannot predict the next one.
#pragma once

#include "partition.h"

// Where a piece's pages lie. The nearest of them stands in for each page that it may not read.
struct BlockPages {
  Page pages[kBlockPages];
  Range read;

  BlockPages(const KVPool& pool, int layer, int kv_head, const Partition::Piece& piece)
      : read{piece.tokens.first / kPageTokens, ceil_div(piece.tokens.end, kPageTokens)} {
    for (int i = 0; i < kBlockPages; i++)
      pages[i] =
          page_of(pool, piece.pages[std::clamp(i, read.first, read.end - 1)], layer, kv_head);
  }
};

// The groups of a block and of the next, in the order of their use. A reader fetches one for each
// that it reads. The first tile stays just ahead of itself, so that a line crosses each cache
// once. Any other tiles have time to fetch the next block, a part each.
class KVPrefetcher {
 public:
  KVPrefetcher(const BlockPages& block, const BlockPages& next, int tiles) : next_(next) {
    static thread_local Scratch<const Element*> scratch;
    at_ = end_ =
        scratch.reserve(4 * kBlockPages * Page::value_columns(next.pages[0].head_dim) / kStrip);
    list(block);
    const ptrdiff_t own = end_ - at_;
    list(next);
    stop_ = at_ + std::min(own + kLead, end_ - at_);
    at_ += std::min(kLead, own);
    part_ = (end_ - stop_) / std::max(tiles - 1, 1) + 1;
  }

  ALWAYS_INLINE void fetch() {
    if (at_ < stop_) prefetch(*at_++, kStripGroupLines);
  }

  void fetch_scales() const {
    for (const Page& page : next_.pages) prefetch(page.key_scales(), 2);
  }

  void next_tile() { stop_ += std::min(part_, end_ - stop_); }

 private:
  static constexpr ptrdiff_t kLead = (8 << 10) / kStripGroupBytes;

  void list(const BlockPages& block) {
    const int dim = block.pages[0].head_dim;
    for (int page = block.read.first; page < block.read.end; page++)
      for (int k = 0; k < dim; k += kGroup) *end_++ = block.pages[page].keys() + k * kPageTokens;
    for (int column = 0; column < dim; column += kPanel)
      for (int page = block.read.first; page < block.read.end; page++)
        for (const int strip : {column, column + kStrip})
          *end_++ = block.pages[page].values() + strip * kPageTokens;
  }

  const BlockPages& next_;
  const Element **at_, **stop_, **end_;
  ptrdiff_t part_;
};
