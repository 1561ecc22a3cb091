"""The KV cache that one endpoint's live conversations need. A shared prefix counts once."""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from itertools import count
from math import inf

from gateway.queue.turn import Turn


class WorkingSet:
    """The prompts of running turns, and of finished turns whose next turn is expected soon."""

    def __init__(self) -> None:
        self.tokens = 0
        self.running: set[Turn] = set()
        self.idle: dict[Turn, None] = {}  # the longest idle first
        self._references: dict[int, int] = {}  # how many turns contain each segment
        self._expiries: list[tuple[float, int, Turn]] = []  # a heap, which outlasts `idle`
        self._order = count()

    @property
    def next_expiry(self) -> float:
        return self._expiries[0][0] if self._expiries else inf

    def shared_tokens(self, turn: Turn) -> int:
        """The tokens of the longest prefix of this prompt that is in the set."""
        references, hashes = self._references, turn.hashes
        if not hashes or hashes[0] not in references:
            return 0
        segments = bisect_left(hashes, True, key=lambda each: each not in references)
        return sum(turn.sizes[:segments])

    def running_tokens(self) -> int:
        sizes: dict[int, int] = {}
        for turn in self.running:
            sizes.update(zip(turn.hashes, turn.sizes, strict=True))
        return sum(sizes.values()) + sum(turn.private_tokens for turn in self.running)

    def start(self, turn: Turn) -> None:
        """Adds a running turn, in place of its conversation's previous turn."""
        self.running.add(turn)
        previous = turn.previous
        if previous and previous in self.idle:
            del self.idle[previous]
            common = previous.anchor + 1  # these segments pass from one turn to the next
            self._add(turn, common)
            self._remove(previous, common)
        else:
            self._add(turn)

    def finish(self, turn: Turn, hold_until: float | None) -> None:
        if turn not in self.running:
            return  # it started while the endpoint's capacity was unknown
        self.running.remove(turn)
        if hold_until is None:
            self._remove(turn)
        else:
            self.idle[turn] = None
            heapq.heappush(self._expiries, (hold_until, next(self._order), turn))

    def release(self, turn: Turn) -> None:
        """Frees a finished turn's room, if it is still held."""
        if turn in self.idle:
            del self.idle[turn]
            self._remove(turn)

    def evicted(self, prefix: Sequence[int]) -> None:
        """The engine has lost this prefix's last segment, so conversations that need it are cold.

        One that has lost only the end that its next turn may rewrite keeps its room.
        """
        last = len(prefix) - 1
        if prefix[last] in self._references:
            for turn in list(self.idle):
                if last <= turn.anchor and turn.hashes[last] == prefix[last]:
                    self.release(turn)

    def expire(self, now: float) -> None:
        """Frees the room of the conversations that did not come back in time."""
        while self._expiries and self._expiries[0][0] <= now:
            self.release(heapq.heappop(self._expiries)[2])

    def shrink(self, tokens: float) -> None:
        """Pauses idle conversations until the set is this small, or none is idle.

        The longest idle goes first, because that is the one that the engine will evict.
        """
        while self.tokens > tokens and self.idle:
            turn = next(iter(self.idle))
            turn.paused = True
            self.release(turn)

    def _add(self, turn: Turn, start: int = 0) -> None:
        references, tokens = self._references, turn.private_tokens
        for segment, size in zip(turn.hashes[start:], turn.sizes[start:], strict=True):
            if segment in references:
                references[segment] += 1
            else:
                references[segment] = 1
                tokens += size
        self.tokens += tokens

    def _remove(self, turn: Turn, start: int = 0) -> None:
        references, tokens = self._references, turn.private_tokens
        for segment, size in zip(turn.hashes[start:], turn.sizes[start:], strict=True):
            others = references.pop(segment) - 1
            if others:
                references[segment] = others
            else:
                tokens += size
        self.tokens -= tokens
