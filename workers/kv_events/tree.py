"""An engine's cached blocks as a radix tree, in which a block is known only by its hash.

An engine may remove a block before the blocks that follow it. It cannot reuse those, so they are
reported as evicted, and come back if the missing block is stored again.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress, count
from operator import attrgetter, ne
from typing import get_args

from bus.cache import Tier
from workers.kv_events.journal import Journal, Node
from workers.kv_events.wire import BlockHash

MAX_NODE_BLOCKS = 2_048  # a split or a merge takes time in proportion

_TIERS: tuple[Tier, ...] = get_args(Tier)  # the fastest first


class BlockTree:
    """Changes reach the journal, and `on_evict`, only when `settle` is called."""

    def __init__(self, journal: Journal, on_evict: Callable[[Sequence[BlockHash]], None]) -> None:
        self.blocks: dict[BlockHash, Node] = {}
        self.node_count = 0
        self._journal = journal
        self._on_evict = on_evict
        self._unsettled: dict[Node, None] = {}

    def holds(self, block: BlockHash) -> bool:
        """Whether the engine has this block, and all before it."""
        return block in self.blocks and self.blocks[block].tier is not None

    def extend(self, parent: BlockHash | None, blocks: Node) -> None:
        """Adds the blocks that are new, with no copy yet. `parent` must be in the tree."""
        hashes = blocks.hashes
        known = next((n for n, each in enumerate(hashes) if each not in self.blocks), len(hashes))
        if known == len(hashes):
            return
        parent = hashes[known - 1] if known else parent
        above = None
        if parent is not None:
            above = self.blocks[parent]
            above = self._cut(above, 0, above.hashes.index(parent) + 1)
        for first in range(known, len(hashes), MAX_NODE_BLOCKS):
            node = replace(
                blocks,
                parent=above,
                start=above.end if above else 0,
                hashes=hashes[first : first + MAX_NODE_BLOCKS],
                copies={},
                children=set(),
            )
            if above:
                above.children.add(node)
            self._register(node)
            above = node

    def count(self, hashes: Sequence[BlockHash], tier: Tier, change: int, most: int) -> None:
        """Changes the number of copies of each known block in a tier, to between 0 and `most`."""
        position = 0
        while position < len(hashes):
            node = self.blocks.get(hashes[position])
            if node is None:
                position += 1
                continue
            first = node.hashes.index(hashes[position])
            length = _common_length(
                node.hashes[first:], hashes[position : position + len(node.hashes)]
            )
            node = self._cut(node, first, first + length)
            copies = min(node.copies.pop(tier, 0) + change, most)
            if copies > 0:
                node.copies[tier] = copies
            self._unsettled[node] = None
            position += length

    def clear(self, rank: int) -> None:
        for node in dict.fromkeys(self.blocks.values()):
            if node.rank == rank:
                node.copies = {}
                self._unsettled[node] = None

    def settle(self, now: float, reason: str) -> None:
        """Records what the changes amount to. `reason` explains the evictions among them."""
        nodes, self._unsettled = sorted(self._unsettled, key=attrgetter("start")), {}
        for node in nodes:
            self._update_tiers(node, now, reason)
        for node in reversed(nodes):
            self._prune(node)
        for node in nodes:
            if node.hashes:
                self._merge_parent_into(node)
            if node.hashes and len(node.children) == 1:
                self._merge_parent_into(next(iter(node.children)))

    def _register(self, node: Node) -> None:
        self.blocks.update(dict.fromkeys(node.hashes, node))
        self.node_count += 1

    def _cut(self, node: Node, first: int, stop: int) -> Node:
        """The node that holds just these blocks of `node`."""
        if stop < len(node.hashes):
            node = self._split(node, stop)
        if first:
            self._split(node, first)
        return node

    def _split(self, node: Node, blocks: int) -> Node:
        """Returns the new upper half. The lower keeps the node's id, as in an ACE engine's tree."""
        upper = replace(
            node, hashes=node.hashes[:blocks], copies=dict(node.copies), children={node}
        )
        if node.parent:
            node.parent.children.remove(node)
            node.parent.children.add(upper)
        node.parent, node.start, node.hashes = upper, upper.end, node.hashes[blocks:]
        self._register(upper)
        if node.tier:
            self._journal.add(upper)
            self._journal.update(node)
        if node in self._unsettled:
            self._unsettled[upper] = None
        return upper

    def _update_tiers(self, top: Node, now: float, reason: str) -> None:
        journal, pending = self._journal, [top]
        while pending:
            node = pending.pop()
            reachable = node.parent is None or node.parent.tier is not None
            fastest = next((tier for tier in _TIERS if tier in node.copies), None)
            before, node.tier = node.tier, fastest if reachable else None
            if before == node.tier:
                continue
            if before and node.tier:
                is_slower = _TIERS.index(node.tier) > _TIERS.index(before)
                journal.update(node)
                journal.note("demote" if is_slower else "promote", node, now)
                continue
            pending += node.children
            if node.tier:
                journal.add(node)
                journal.note("insert", node, now)
            else:
                journal.note("evict", node, now, reason)
                journal.remove(node)
                self._on_evict(node.hashes)

    def _prune(self, leaf: Node) -> None:
        """Forgets a leaf that has no copy, and then each ancestor that becomes such a leaf."""
        node: Node | None = leaf
        while node and node.hashes and not (node.copies or node.children):
            for block in node.hashes:
                del self.blocks[block]
            node.hashes = []
            self.node_count -= 1
            if node.parent:
                node.parent.children.remove(node)
            node = node.parent

    def _merge_parent_into(self, node: Node) -> None:
        """Keeps a reply that grows, or is demoted, a block at a time in one node."""
        upper = node.parent
        if not upper or len(upper.children) > 1 or _state(upper) != _state(node):
            return
        if len(upper.hashes) + len(node.hashes) > MAX_NODE_BLOCKS:
            return
        self.blocks.update(dict.fromkeys(upper.hashes, node))
        node.parent, node.start, node.hashes = upper.parent, upper.start, upper.hashes + node.hashes
        upper.hashes = []
        self.node_count -= 1
        if node.parent:
            node.parent.children.remove(upper)
            node.parent.children.add(node)
        if node.tier:
            self._journal.remove(upper)
            self._journal.update(node)


_state = attrgetter("request_id", "copies", "hits", "block_tokens")


def _common_length(first: Sequence[BlockHash], second: Sequence[BlockHash]) -> int:
    differences = compress(count(), map(ne, first, second))
    return next(differences, min(len(first), len(second)))
