"""The algorithms behind `RadixTree`'s calls: insert, evict, move between tiers, restore, audit."""
