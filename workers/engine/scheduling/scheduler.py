"""Decide what each step computes: continuous batching with chunked prefill and preemption."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from kernels import PAGE_TOKENS, Chunk
from workers.engine.cache.prefix_cache import Claim, PrefixCache
from workers.engine.errors import RequestError
from workers.engine.scheduling.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Limits:
    prefill_tokens: int = 256  # in one step; every decoding request adds its one token
    running: int = 64
    waiting: int = 1024


@dataclass(frozen=True, slots=True)
class Step:
    copies: list[tuple[int, int]]  # pages to copy first: source, target
    chunks: dict[Sequence, Chunk]


class Scheduler:
    """Pages are handed out only in `schedule`, so a request may be removed while a step runs."""

    def __init__(self, cache: PrefixCache, limits: Limits) -> None:
        self.waiting: deque[Sequence] = deque()  # these hold nothing
        self.running: dict[Sequence, Claim] = {}  # oldest first
        self.prompt_tokens = self.cached_tokens = 0  # of every request admitted so far
        self._cache = cache
        self._limits = limits

    def add(self, sequence: Sequence) -> None:
        if len(self.waiting) >= self._limits.waiting:
            message = f"{len(self.waiting)} requests are waiting for this engine; try again soon."
            raise RequestError(message, status=429, code="queue_full")
        self.waiting.append(sequence)

    def schedule(self) -> Step:
        self._make_room_to_decode()
        self._admit()
        pending = [sequence.pending for sequence in self.running]
        sizes = chunk_sizes(pending, self._limits.prefill_tokens)
        chunks = {
            sequence: self._chunk(sequence, size)
            for sequence, size in zip(self.running, sizes, strict=True)
            if size
        }
        return Step(self._cache.take_copies(), chunks)

    def advance(self, sequence: Sequence, chunk: Chunk) -> None:
        """Record that a chunk was computed. A prompt is shared as soon as it is whole."""
        sequence.computed = chunk.end
        if chunk.start < sequence.prompt_tokens <= chunk.end:
            self._store(sequence)
            if sequence.prefix_recurs:
                self._cache.protect(sequence.tokens, sequence.scope)

    def remove(self, sequence: Sequence) -> None:
        """Whether it finished or was aborted, what it computed stays in the cache."""
        if sequence in self.running:
            self._store(sequence)
            self._cache.release(self.running.pop(sequence))
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def _make_room_to_decode(self) -> None:
        """When pages run out, the youngest request gives up its own, and resumes later."""
        for sequence, claim in list(self.running.items()):
            while sequence in self.running and not self._cache.grow(claim, sequence.length):
                youngest = next(reversed(self.running))
                self.remove(youngest)
                self.waiting.appendleft(youngest)

    def _admit(self) -> None:
        for sequence in list(self.waiting):
            if len(self.running) >= self._limits.running:
                return
            if self._awaits_shared_prefix(sequence):
                continue
            # A page to spare for each running request, or the newcomer would soon be preempted.
            claim = self._cache.claim(
                sequence.tokens, sequence.scope, spare_pages=len(self.running)
            )
            if claim is None:
                return  # Nobody overtakes it, so a long prompt cannot starve.
            self.waiting.remove(sequence)
            self.running[sequence] = claim
            sequence.computed = claim.lease.length
            if not sequence.admitted_before:
                sequence.admitted_before, sequence.cached_tokens = True, sequence.computed
                self.prompt_tokens += sequence.prompt_tokens
                self.cached_tokens += sequence.cached_tokens
                sequence.prefix_recurs = self._cache.sight_static_prefix(claim, sequence.tokens)

    def _awaits_shared_prefix(self, sequence: Sequence) -> bool:
        """Whether another request is prefilling a page or more that this one could then reuse."""
        for leader in self.running:
            if leader.computed >= leader.prompt_tokens:
                continue
            shared = _shared_tokens(sequence, leader)
            if shared - self._cache.reusable(sequence.tokens, sequence.scope) >= PAGE_TOKENS:
                if leader.computed < shared:
                    return True
                self._store(leader)
        return False

    def _store(self, sequence: Sequence) -> None:
        self._cache.store(self.running[sequence], sequence.tokens[: sequence.computed])

    def _chunk(self, sequence: Sequence, size: int) -> Chunk:
        start, table = sequence.computed, self.running[sequence].table
        tokens = sequence.tokens[start : start + size]
        return Chunk(tokens, start, table, wants_logits=size == sequence.pending)


def chunk_sizes(pending: list[int], budget: int) -> list[int]:
    """Share a step among requests, given oldest first with the tokens that each has pending.

    Decodes always run. Then the shortest prefill goes first, so that a warm request does not wait
    behind a cold one; but the oldest is sure of a quarter of the budget, so that it cannot starve.
    """
    sizes = [int(tokens == 1) for tokens in pending]
    prefills = [index for index, tokens in enumerate(pending) if tokens > 1]
    if prefills:
        sizes[prefills[0]] = min(pending[prefills[0]], budget // 4)
        budget -= sizes[prefills[0]]
    for index in sorted(prefills, key=pending.__getitem__):
        more = min(pending[index] - sizes[index], budget)
        sizes[index] += more
        budget -= more
    return sizes


def _shared_tokens(follower: Sequence, leader: Sequence) -> int:
    """How much of the leader's prompt the follower could reuse."""
    if follower.scope.namespace != leader.scope.namespace:
        return 0
    most = min(follower.length - 1, follower.scope.limit, leader.prompt_tokens, leader.scope.limit)
    differences = np.flatnonzero(follower.tokens[:most] != leader.tokens[:most])
    return int(differences[0]) if len(differences) else most
