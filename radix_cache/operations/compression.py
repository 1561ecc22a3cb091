"""Compression: fold chains of only children, left by turns and splits, into single nodes."""

from radix_cache.node import Node
from radix_cache.retention import Holds
from radix_cache.trie import Trie


def compress(trie: Trie, holds: Holds) -> int:
    """Merge what can be merged, and return how many nodes that saved."""
    before = trie.node_count
    for tail in reversed(trie.root.subtree()[1:]):
        if not trie.contains(tail):  # it was folded into a node below
            continue
        heads = []
        for head in tail.parent.upward():
            if head in holds.ending_at or not _can_merge(trie, head, tail):
                break
            heads.append(head)
        if heads:
            trie.merge(heads[::-1], tail)
    return before - trie.node_count


def _can_merge(trie: Trie, head: Node, tail: Node) -> bool:
    return (
        len(head.children) == 1
        and head.ref_count == 0
        # A head used since its tail was would grow old with it, and be evicted too soon.
        and head.last_accessed == tail.last_accessed
        and all(store.can_merge(head, tail) for store in trie.stores)
    )
