"""The engine's loop, a step at a time, over a model that notices any wrong page or state.

In place of keys, values and states it stores a digest of the prefix at each position, and it reads
all of them back on every step. Its next token depends on the whole prefix, as a real model's does.
"""

import asyncio
import sys
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import torch

from ace_kernels import PAGE_TOKENS
from ace_kernels.steps import HostSteps
from bus.cache import Flow
from radix_cache import COMPRESSED, FULL, STATE, WINDOW
from tests.workers.engine.queued import QueuedSteps
from workers.engine.cache.config import CacheConfig
from workers.engine.cache.prefix_cache import PrefixCache
from workers.engine.cache.reuse_limits import ReuseLimits
from workers.engine.engine import Engine
from workers.engine.runner import ModelRunner
from workers.engine.sampling.sampler import Sampler, SamplingParams
from workers.engine.scheduling.config import SchedulerConfig
from workers.engine.scheduling.sequence import Sequence

VOCABULARY = 5
COUNTING = range(200, 400)  # after one of these the model says the next, so it can copy a prompt
POISON = 666  # the model raises on a batch that holds this token
EVERYTHING = ReuseLimits("a:a", limit=sys.maxsize)
KINDS = {"full": {}, "window": {"window": 20}, "state": {"states": 24}, "compressed": {"ratio": 5}}


def extend(digest, token):
    return (digest * 1_000_003 + int(token) + 1) % (2**61 - 1)


def next_token(last, digest):
    return int(last) + 1 if last in COUNTING else digest % VOCABULARY


def expected_reply(prompt, count):
    *_, digest = accumulate(prompt, extend, initial=1)
    tokens = [prompt[-1]]
    for _ in range(count):
        tokens.append(next_token(tokens[-1], digest))
        digest = extend(digest, tokens[-1])
    return tokens[1:]


class DigestPool:
    slot_bytes = 16

    def __init__(self, slots):
        self.slots = slots
        self.cells = np.zeros((slots, 2), np.int64)  # a token, and the digest so far

    def commit(self, pages):
        self.committed = pages

    def copy_page(self, source, target):
        pages = self.cells.reshape(-1, PAGE_TOKENS, 2)
        pages[target] = pages[source]

    def host_rows(self, count):
        return np.empty((count, self.slot_bytes), np.uint8)

    def read(self, slots):
        return torch.from_numpy(self.cells[np.asarray(slots)].view(np.uint8))

    def write(self, slots, rows):
        self.cells[np.asarray(slots)] = np.ascontiguousarray(rows.numpy()).view(np.int64)


def slots_of(table, positions):
    index, offset = np.divmod(np.asarray(positions, np.int64), PAGE_TOKENS)
    assert (table[index] >= 0).all(), "a page that is needed is missing"
    return table[index] * PAGE_TOKENS + offset


class DigestModel:
    def __init__(self, window=None, ratio=0):
        self.config = SimpleNamespace(vocab_size=1000, max_model_len=100_000, window=window)
        self.ratio = ratio
        self.computed = self.steps = 0

    def refuse_poison(self, chunks):
        if any(POISON in chunk.tokens for chunk in chunks):
            raise ValueError("poisoned")

    def forward(self, chunks, pools):
        self.refuse_poison(chunks)
        self.steps += 1
        samples = [token for chunk in chunks for token in self._compute(chunk, pools)]
        logits = np.zeros((len(samples), self.config.vocab_size), np.float32)
        logits[:, VOCABULARY:] = -50
        logits[np.arange(len(samples)), samples] = 2
        return torch.from_numpy(logits)

    def _compute(self, chunk, pools):
        cells = pools[FULL].cells[slots_of(chunk.pages, range(chunk.start))].tolist()
        digest = 1
        for token, stored in cells:
            digest = extend(digest, token)
            assert stored == digest, "a page holds another prefix's KV"
        if STATE in pools and chunk.start:
            assert pools[STATE].cells[chunk.state[0], 1] == digest, "another prefix's state"
        if WINDOW in pools:
            seen = range(max(0, chunk.start - self.config.window + 1), chunk.start)
            in_window = pools[WINDOW].cells[slots_of(chunk.window_pages, seen)].tolist()
            assert in_window == cells[seen.start :], "a window page holds another prefix's KV"

        new = [(token, digest := extend(digest, token)) for token in chunk.tokens.tolist()]
        positions = range(chunk.start, chunk.end)
        pools[FULL].cells[slots_of(chunk.pages, positions)] = new
        if WINDOW in pools:
            pools[WINDOW].cells[slots_of(chunk.window_pages, positions)] = new
        if STATE in pools:
            pools[STATE].cells[chunk.state[1]] = new[-1]
        if COMPRESSED in pools:
            self._compress(chunk, pools[COMPRESSED].cells, [*cells, *map(list, new)])
        self.computed += len(new)
        return [next_token(*cell) for cell in new[len(new) - chunk.logits :]]

    def _compress(self, chunk, pool, cells):
        """A group's slot holds the cell of its last token."""
        groups, earlier = cells[self.ratio - 1 :: self.ratio], chunk.start // self.ratio
        slots = chunk.groups[COMPRESSED][: len(groups)]
        assert pool[slots[:earlier]].tolist() == groups[:earlier], "another prefix's groups"
        for slot, cell in zip(slots[earlier:], groups[earlier:], strict=True):
            pool[slot] = cell


class Job:
    def __init__(
        self,
        engine,
        prompt,
        max_tokens,
        reuse,
        *,
        flow=None,
        parent=None,
        ends=(),
        grammar=None,
        **sampling,
    ):
        self.prompt, self.max_tokens = list(prompt), max_tokens
        self.sequence = Sequence(
            np.array(prompt, np.int32),
            max_tokens=max_tokens,
            end_tokens=frozenset(ends),
            sampler=Sampler(SamplingParams(**{"temperature": 0} | sampling), ends, grammar),
            reuse=reuse,
            flow=flow or Flow(),
            parent=parent and parent.sequence,
        )
        submission = ExitStack()
        self.next_output = submission.enter_context(engine.submit(self.sequence))
        self.abort = submission.close

    @property
    def reply(self):
        return self.sequence.tokens[len(self.prompt) :].tolist()

    @property
    def is_right(self):
        return self.reply == expected_reply(self.prompt, self.max_tokens)

    @property
    def cached(self):
        return self.sequence.cached_tokens


class Bench:
    """`window`, `states` and `ratio` add components; `config` takes other CacheConfig fields.

    `queued` runs steps as on a GPU.
    """

    def __init__(
        self, pages, *, window=None, window_pages=None, states=0, ratio=0, config=None, **limits
    ):
        slots = {FULL: pages * PAGE_TOKENS}
        if window:
            slots[WINDOW] = (window_pages or pages) * PAGE_TOKENS
        if states:
            slots[STATE] = states
        ratios = {COMPRESSED: ratio} if ratio else {}
        slots |= {name: pages * PAGE_TOKENS // each + 8 for name, each in ratios.items()}
        pools = {name: DigestPool(count) for name, count in slots.items()}
        config = CacheConfig(slots, window, ratios=ratios, **{"eviction": "lru"} | (config or {}))
        self._assemble(DigestModel(window, ratio), pools, config, **limits)

    def _assemble(self, model, pools, config, queued=False, **limits):
        self.model = model
        self.cache = PrefixCache(pools, config)
        limits = SchedulerConfig(**{"max_draft_tokens": 0, "plans_beside_prefill": queued} | limits)
        steps = self.steps_for(model, pools, queued)
        self.engine = Engine(ModelRunner(model, pools, steps), self.cache, limits)
        self.scheduler = self.engine.scheduler
        self._jobs = []  # a job that nobody refers to would be collected, and so aborted

    def steps_for(self, model, pools, queued):
        if queued:
            return QueuedSteps(model, pools)
        return HostSteps(partial(model.forward, pools=pools))

    def submit(self, prompt, max_tokens=1, reuse=EVERYTHING, **options):
        self._jobs.append(Job(self.engine, prompt, max_tokens, reuse, **options))
        return self._jobs[-1]

    async def step(self):
        busy = await self.engine.step()
        self.cache.audit()
        if launched := self.engine._next:
            self._check_pages_are_held(launched.step)
        return busy

    def _check_pages_are_held(self, step):
        """Or a load from another tier could be given a page that the step is using."""
        for sequence, chunk in step.chunks.items():
            held = {
                refs.name: set(refs.pages) for refs in self.scheduler.running[sequence].all_refs
            }
            assert held[FULL] >= set(chunk.pages)
            assert held.get(STATE, set()) >= set(chunk.state or ())
            if WINDOW in held:
                oldest = max(0, chunk.start - self.model.config.window + 1)
                assert held[WINDOW] >= set(chunk.window_pages[oldest // PAGE_TOKENS :])

    async def finish(self):
        async with asyncio.timeout(60):
            while self.scheduler.running or len(self.scheduler.waiting):
                busy = await self.step()
                await asyncio.sleep(0 if busy else 0.001)  # a copy between tiers is under way

    async def run(self, prompt, max_tokens=1, reuse=EVERYTHING):
        job = self.submit(prompt, max_tokens, reuse)
        await self.finish()
        assert job.is_right
        return job


def words(first, count):
    """Tokens that share nothing with those of another `first`."""
    return [first, *(index % 100 for index in range(count - 1))]
