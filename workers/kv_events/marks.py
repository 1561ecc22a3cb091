"""Which of the gateway's segments an engine holds, by the blocks in which they end."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from struct import pack

from bus.cache import Chain
from workers.kv_events.wire import BlockHash

MAX_MARKS = 100_000


@dataclass(eq=False, slots=True)
class Mark:
    """The end of a segment. It is held while one of its blocks is, or a mark that follows it.

    Its depth is an estimate, and may lie past the place where two prompts part. So it has a block
    on the path of each.
    """

    hash: int
    tenant: str
    parent: "Mark | None"
    depth: int  # in the engine's tokens
    blocks: dict[BlockHash, None] = field(default_factory=dict)  # the newest last
    children: int = 0


class Marks:
    def __init__(self) -> None:
        self._marks: OrderedDict[int, Mark] = OrderedDict()  # a mark comes before its parent
        self._by_block: dict[BlockHash, set[Mark]] = {}
        self._dropped: set[Mark] = set()
        self._stored: set[Mark] = set()

    def match(self, hashes: Sequence[int]) -> list[Mark]:
        """The leading marks of a chain that are held."""
        held = []
        for each in hashes:
            if each not in self._marks:
                break
            held.append(self._marks[each])
        return held

    def hold(self, tenant: str, ends: Iterable[tuple[int, int, BlockHash | None]]) -> None:
        """Takes a chain: each segment's hash, depth and block. The last must have a block."""
        mark = None
        for hashed, depth, block in ends:
            parent, mark = mark, self._marks.get(hashed)
            if mark is None:
                mark = self._marks[hashed] = Mark(hashed, tenant, parent, depth)
                if parent:
                    parent.children += 1
            if block is not None:
                mark.blocks[block] = None
                self._by_block.setdefault(block, set()).add(mark)
        if mark:
            self._stored.add(mark)
        while mark:
            self._marks.move_to_end(mark.hash)
            mark = mark.parent
        while len(self._marks) > MAX_MARKS:
            oldest = next(iter(self._marks.values()))
            for block in list(oldest.blocks):
                self._release(oldest, block)

    def evicted(self, blocks: Sequence[BlockHash]) -> None:
        for block in self._by_block.keys() & blocks:
            for mark in list(self._by_block[block]):
                self._release(mark, block)

    def changes(self) -> tuple[tuple[Chain, ...], tuple[Chain, ...]]:
        """The chains dropped since the last call, and those stored."""
        dropped = [mark for mark in self._dropped if mark.parent not in self._dropped]
        held = set(filter(None, map(self._still_held, self._stored)))
        self._dropped, self._stored = set(), set()
        return tuple(map(_chain, dropped)), tuple(map(_chain, held))

    def everything(self) -> tuple[Chain, ...]:
        return tuple(_chain(mark) for mark in self._marks.values() if not mark.children)

    def _release(self, released: Mark, block: BlockHash) -> None:
        del released.blocks[block]
        self._by_block[block].remove(released)
        if not self._by_block[block]:
            del self._by_block[block]
        mark: Mark | None = released
        while mark and not (mark.blocks or mark.children):
            del self._marks[mark.hash]
            self._dropped.add(mark)
            mark = mark.parent
            if mark:
                mark.children -= 1

    def _still_held(self, mark: Mark | None) -> Mark | None:
        while mark and mark in self._dropped:
            mark = mark.parent
        return mark


def _chain(last: Mark) -> Chain:
    hashes, sizes = [], []
    mark: Mark | None = last
    while mark:
        hashes.append(mark.hash)
        sizes.append(max(1, mark.depth - (mark.parent.depth if mark.parent else 0)))
        mark = mark.parent
    layout = f"<{len(hashes)}q"
    return Chain(last.tenant, pack(layout, *hashes[::-1]), pack(layout, *sizes[::-1]))
