"""One engine's cache, from its KV events and from what gateways say of its requests. No I/O.

A gateway sends each request with a tag as its `session_id`, which the engine repeats in the
events that store its blocks. That gives the blocks' tenant, and the request's path in the tree.
"""

import sys
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from operator import attrgetter

from bus.cache import FinishedRequest, read_tag
from bus.grant import is_internal
from workers.kv_events.journal import Journal, Node
from workers.kv_events.marks import Mark, Marks
from workers.kv_events.states import States
from workers.kv_events.tree import BlockTree
from workers.kv_events.wire import CLEARED, REMOVED, STORED, BlockHash, EventsLost, KVEvent

MAX_BLOCKS = 4_000_000
MAX_NODES = 200_000
MAX_OPEN_REQUESTS = 10_000  # a gateway that dies never says how its requests ended
LAST_BLOCKS = 64  # remembered of each open request, since its very last may be evicted at once
NO_TENANT = "(none)"  # of the engine's own warm-up, and of gateways' test requests


class CacheMirror:
    def __init__(self, *, counts_copies: bool) -> None:
        """`counts_copies`: the engine may store a block twice, and then removes it twice."""
        self.journal = Journal()
        self.marks = Marks()
        self.block_tokens = 0
        self.has_tags = False
        self._tree = BlockTree(self.journal, self.marks.evicted)
        self._states = States()
        self._most_copies = sys.maxsize if counts_copies else 1
        self._last_blocks: OrderedDict[str, deque[BlockHash]] = OrderedDict()
        self._token_scale = 1.0  # the engine's tokens for each that a gateway estimates

    def apply(self, events: Sequence[KVEvent], rank: int, now: float) -> None:
        """Takes one step's events. Raises EventsLost."""
        tree = self._tree
        for (kind, tier), run in groupby(self._for_tree(events), attrgetter("type", "tier")):
            if kind == CLEARED:
                tree.settle(now, "capacity")
                tree.clear(rank)
                tree.settle(now, "flush")
            elif kind == REMOVED and tier:
                # vLLM removes a prompt block by block from its end, so this order joins them.
                hashes = [block for event in reversed(list(run)) for block in event.block_hashes]
                tree.count(hashes, tier, -1, self._most_copies)
            elif kind == STORED and tier:
                for event in run:
                    self._extend(event, rank, now)
                    tree.count(event.block_hashes, tier, 1, self._most_copies)
        tree.settle(now, "capacity")
        if len(tree.blocks) + len(self._states) > MAX_BLOCKS or tree.node_count > MAX_NODES:
            raise EventsLost(f"its cache has over {MAX_BLOCKS:,} blocks or {MAX_NODES:,} nodes")

    def finished(self, request: FinishedRequest, now: float) -> None:
        """Counts a request's hits, which no event reports, and marks where its segments end."""
        if request.prompt_tokens and request.estimated_tokens:
            self._token_scale = request.prompt_tokens / request.estimated_tokens
        hashes = memoryview(request.chain.hashes).cast("q").tolist()
        known = self.marks.match(hashes)
        path, reach = self._path_of(request, known)
        for node in path:
            if node.start < (request.cached_tokens or 0):
                node.hits += 1
                self.journal.note("hit", node, now)
            node.last_accessed = now
            self.journal.update(node)
        if not path:
            return
        if not is_internal(request.request_id):
            self.journal.requests.append((request.request_id, path[-1].id))
        depths = [each for each in self._depths(request, known) if each < reach + self.block_tokens]
        blocks = list(self._blocks_at(path, [min(depth, reach) for depth in depths]))
        self.marks.hold(request.chain.tenant, zip(hashes, depths, blocks, strict=False))

    def _for_tree(self, events: Sequence[KVEvent]) -> Iterator[KVEvent]:
        """Applies the events of a hybrid model's other groups, and yields the rest."""
        for event in events:
            if event.type == CLEARED:
                self._states.clear()
            if self._states.is_for_tree(event):
                yield event
            elif event.type in (STORED, REMOVED) and event.tier:
                self.marks.evicted(self._states.apply(event))

    def _extend(self, event: KVEvent, rank: int, now: float) -> None:
        hashes, parent = event.block_hashes, event.parent_block_hash
        if not (hashes and event.block_size > 0):
            return
        if parent is not None and parent not in self._tree.blocks:
            # A slower tier may outlast a block's parent, and vLLM may store a part of one block.
            if event.tier == "device" and len(hashes) > 1:
                raise EventsLost("it stored blocks that follow one that it never reported")
            return
        request_id, tenant = read_tag(event.session_id or "")
        tenant = self._tree.blocks[parent].tenant if parent is not None else tenant or NO_TENANT
        blocks = Node(None, 0, hashes, event.block_size, rank, tenant, request_id, now)
        self._tree.extend(parent, blocks)
        self.block_tokens = max(self.block_tokens, event.block_size)
        if request_id:
            self.has_tags = True
            last = self._last_blocks.setdefault(request_id, deque(maxlen=LAST_BLOCKS))
            last.extend(hashes[-LAST_BLOCKS:])
            if len(self._last_blocks) > MAX_OPEN_REQUESTS:
                self._last_blocks.popitem(last=False)

    def _path_of(self, request: FinishedRequest, known: Sequence[Mark]) -> tuple[list[Node], int]:
        """The nodes that a request ran through, and the depth up to which they are its own."""
        tree, stored = self._tree, self._last_blocks.pop(request.request_id, deque())
        last = next(filter(tree.holds, reversed(stored)), None)
        if last is not None:
            node = tree.blocks[last]
            return _path_to(node), node.start + (node.hashes.index(last) + 1) * node.block_tokens
        # It stored nothing, so it followed the path of an earlier prompt for all that it reused.
        cached = request.cached_tokens or 0
        last = next((next(reversed(mark.blocks)) for mark in reversed(known) if mark.blocks), None)
        if last is None or not cached:
            return [], 0
        node = tree.blocks[last]
        while node.end < cached and len(held := [it for it in node.children if it.tier]) == 1:
            node = held[0]
        return [each for each in _path_to(node) if each.start < cached], min(cached, node.end)

    def _depths(self, request: FinishedRequest, known: Sequence[Mark]) -> list[int]:
        """Where each segment ends. The new ones share the rest of the prompt by their sizes."""
        sizes = memoryview(request.chain.tokens).cast("q").tolist()
        prompt = request.prompt_tokens or round(request.estimated_tokens * self._token_scale)
        depths = [min(mark.depth, prompt) for mark in known]
        start = depths[-1] if depths else 0
        scale = (prompt - start) / max(1, request.estimated_tokens - sum(sizes[: len(known)]))
        return depths + [start + round(end * scale) for end in accumulate(sizes[len(known) :])]

    def _blocks_at(self, path: list[Node], depths: list[int]) -> Iterator[BlockHash | None]:
        """For each segment, the last of its blocks at which a prompt can resume, if it has one."""
        ends, before = [node.end for node in path], 0

        def last_block(depth: int) -> BlockHash:
            depth = max(depth - depth % self.block_tokens, path[0].block_tokens)
            node = path[bisect_left(ends, depth)]
            return node.hashes[(depth - node.start - 1) // node.block_tokens]

        for number, depth in enumerate(depths, 1):
            own = map(last_block, range(depth, min(before, depth) - 1, -self.block_tokens))
            fallback = last_block(depth) if number == len(depths) else None
            yield next(filter(self._states.can_resume_at, own), fallback)
            before = depth


def _path_to(last: Node) -> list[Node]:
    path = [last]
    while parent := path[-1].parent:
        path.append(parent)
    return path[::-1]
