"""A simulated engine that takes time, like vLLM: first come, first served, with chunked prefill."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gateway.queue import Turn
from gateway.simulator.trace import Request
from radix_cache import FULL, Evict, Full, Insert, Lease, Prefix, RadixTree

# Seconds, for about an 8B model on an H100.
PER_STEP = 0.006
PER_PREFILLED_TOKEN = 22e-6
PER_ATTENDED_PAIR = 1.1e-9  # in prefill, each token attends to all that precede it
PER_READ_TOKEN = 48e-9  # each decode step reads every running request's KV
PER_LOADED_TOKEN = 5e-6  # from the host tier: 128 KB at 25 GB/s
PREFILL_CHUNK = 8192
DECODE_STEPS = 8  # simulated as one while nothing is in prefill


class Slowness(NamedTuple):
    """How many times as long as the costs above an engine takes."""

    steps: float = 1.0
    tokens: float = 1.0  # to prefill them, and to read their KV


H100 = Slowness()


def prefill_seconds(tokens: int, after: int) -> float:
    """The cost of prefilling these tokens, when `after` tokens precede them."""
    return tokens * (PER_PREFILLED_TOKEN + PER_ATTENDED_PAIR * (after + tokens / 2))


@dataclass(eq=False, slots=True)
class Job:
    """A request, and how far an engine has come with it."""

    request: Request
    turn: Turn
    cached_tokens: int = 0
    prefill_left: int = 0
    reply_left: int = 0
    first_token_at: float | None = None
    lease: Lease | None = None


class BatchingEngine:
    def __init__(
        self, capacity: int, host_capacity: int, block_tokens: int, policy: str, slowness: Slowness
    ) -> None:
        self._slowness = slowness
        self.tree = RadixTree(Full(capacity // block_tokens), policy=policy)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._prefilled: list[Job] = []
        self._block_tokens = block_tokens
        # What the device and the host tier hold between them.
        both = Full((capacity + host_capacity) // block_tokens)
        self._both_tiers = RadixTree(both, policy=policy) if host_capacity else None

    @property
    def in_flight(self) -> int:
        return len(self.waiting) + len(self.running)

    @property
    def queued_tokens(self) -> int:
        return sum(each.prefill_left for each in (*self.waiting, *self.running))

    def tokens_in(self, blocks: int, request: Request) -> int:
        return min(blocks * self._block_tokens, request.prompt_tokens)

    def cached_tokens(self, request: Request) -> int:
        return self.tokens_in(self.tree.match(Prefix(request.blocks)).length, request)

    def add(self, job: Job) -> None:
        job.prefill_left = job.request.prompt_tokens - self.cached_tokens(job.request)
        self.waiting.append(job)

    def step(self, now: float) -> float:
        """Runs one step of the batch, and returns the time at which it ends."""
        slowness = self._slowness
        seconds, budget = slowness.steps * PER_STEP, PREFILL_CHUNK
        while self.waiting and self._fits(self.waiting[0].request):
            seconds += PER_LOADED_TOKEN * self._admit(self.waiting.popleft(), now)
        decoding = [each for each in self.running if not each.prefill_left]
        steps = 1
        if len(decoding) == len(self.running):
            steps = min(DECODE_STEPS, *(each.reply_left for each in decoding))
        for job in self.running:
            if size := min(budget, job.prefill_left):
                before = job.request.prompt_tokens - job.prefill_left
                seconds += slowness.tokens * prefill_seconds(size, before)
                budget -= size
                job.prefill_left -= size
                if not job.prefill_left:
                    job.first_token_at = now + seconds
                    self._prefilled.append(job)
        for job in decoding:
            job.reply_left -= steps
            seconds += slowness.tokens * PER_READ_TOKEN * job.request.prompt_tokens
        return now + steps * seconds

    def take_prefilled(self) -> list[Job]:
        """The jobs that got their first token in the last step."""
        prefilled, self._prefilled = self._prefilled, []
        return prefilled

    def take_finished(self, now: float) -> list[Job]:
        finished = [each for each in self.running if not each.reply_left]
        for job in finished:
            assert job.lease
            self.running.remove(job)
            self.tree.release(job.lease, now)
        return finished

    def _fits(self, request: Request) -> bool:
        """Whether the running requests leave room for it. It may share their blocks."""
        tree = self.tree
        if not self.running or tree.locked + len(request.blocks) <= tree.capacity:
            return True
        shared = max(_common_blocks(request, each.request) for each in self.running)
        return tree.locked + len(request.blocks) - shared <= tree.capacity

    def _admit(self, job: Job, now: float) -> int:
        """Returns the tokens to load from the host tier."""
        request = job.request
        job.lease, on_device = _store(self.tree, request, now)
        found = on_device
        if self._both_tiers:
            lease, on_either = _store(self._both_tiers, request, now)
            self._both_tiers.release(lease, now)
            found = max(found, on_either)
        job.cached_tokens = max(0, min(found * self._block_tokens, request.prompt_tokens - 1))
        job.prefill_left = max(1, request.prompt_tokens - job.cached_tokens)
        job.reply_left = max(1, request.reply_tokens)
        self.running.append(job)
        return (found - on_device) * self._block_tokens


def _store(tree: RadixTree, request: Request, now: float) -> tuple[Lease, int]:
    """Caches and locks a prompt. Returns its lease, and how many blocks were already there."""
    prefix = Prefix(request.blocks)
    lease = tree.acquire(prefix, now)
    found = lease.length
    slots = np.zeros(len(prefix) - found, np.int8)  # the tree only counts these slots
    tree.insert(Insert(prefix, {FULL: slots}, now, lease, request.reply_tokens))
    if tree.used > tree.capacity:
        tree.evict(Evict(tree.used - tree.capacity, now))
    return lease, found


def _common_blocks(first: Request, second: Request) -> int:
    """An id stands for its whole prefix, so equal ids occur only in the common prefix."""
    length = min(len(first.blocks), len(second.blocks))
    return int(np.count_nonzero(first.blocks[:length] == second.blocks[:length]))
