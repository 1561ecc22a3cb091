"""Belady's policy evicts what is needed furthest ahead. It is an offline upper bound."""

from __future__ import annotations

from collections.abc import Sequence
from sys import maxsize

from sortedcontainers import SortedList

from radix_cache.node import Node
from radix_cache.policies.base import Policy, Visit

NEVER = maxsize


def next_uses(keys: Sequence[Sequence[int]]) -> list[list[int]]:
    """For each element of each key, the position of the next key that holds it.

    The ids must be chained, as a trace's are: an equal id stands for an equal prefix.
    """
    upcoming: dict[int, int] = {}
    uses = []
    for position in reversed(range(len(keys))):
        uses.append([upcoming.get(element, NEVER) for element in keys[position]])
        upcoming.update(dict.fromkeys(keys[position], position))
    return uses[::-1]


class Belady(Policy):
    def __init__(self) -> None:
        self._leaves: SortedList[tuple[int, int, Node]] = SortedList()
        self._keys: dict[Node, tuple[int, int, Node]] = {}

    def visit(self, visit: Visit, length: int, now: float) -> list[tuple[int, int]]:
        uses = [NEVER] * length if visit.next_use is None else visit.next_use[:length]
        ends = {use: end for end, use in enumerate(uses, 1)}
        return sorted((end, use) for use, end in ends.items())

    def offer(self, leaf: Node) -> None:
        key = (NEVER if leaf.note is None else leaf.note, leaf.node_id, leaf)
        self._keys[leaf] = key
        self._leaves.add(key)

    def withdraw(self, node: Node) -> None:
        if key := self._keys.pop(node, None):
            self._leaves.remove(key)

    def victim(self, now: float) -> Node | None:
        return self._leaves[-1][-1] if self._leaves else None
