"""The engine's loop, a step at a time, over a model that notices any wrong page.

In place of keys and values it stores a digest of the prefix at each position, and it reads all of
them back on every step. Its next token depends on the whole prefix, as a real model's does.
"""

import sys
from contextlib import ExitStack
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import torch

from kernels import PAGE_TOKENS
from workers.engine.cache.scope import Scope
from workers.engine.engine import Engine
from workers.engine.runner import Runner
from workers.engine.sampling import Sampler, Sampling
from workers.engine.scheduling.scheduler import Limits
from workers.engine.scheduling.sequence import Sequence

VOCABULARY = 5
POISON = 666  # the model raises on a batch that holds this token
EVERYTHING = Scope("a:a", limit=sys.maxsize)


def extend(digest, token):
    return (digest * 1_000_003 + int(token) + 1) % (2**61 - 1)


def expected_reply(prompt, count):
    *_, digest = accumulate(prompt, extend, initial=1)
    reply = []
    for _ in range(count):
        reply.append(digest % VOCABULARY)
        digest = extend(digest, reply[-1])
    return reply


class DigestPool:
    def __init__(self, pages):
        self.pages = pages
        self.cells = np.zeros((pages, PAGE_TOKENS, 2), np.int64)  # a token, and the digest so far

    def copy_page(self, source, target):
        self.cells[target] = self.cells[source]


class DigestModel:
    config = SimpleNamespace(vocab_size=1000, max_model_len=100_000)
    new_pool = DigestPool

    def __init__(self):
        self.computed = 0

    def forward(self, chunks, pool):
        if any(POISON in chunk.tokens for chunk in chunks):
            raise ValueError("poisoned")
        logits = np.zeros((len(chunks), VOCABULARY), np.float32)
        for row, chunk in zip(logits, chunks, strict=True):
            digest = 1
            for token, stored in pool.cells[chunk.pages].reshape(-1, 2)[: chunk.start].tolist():
                digest = extend(digest, token)
                assert stored == digest, "a page holds another prefix's KV"
            for position, token in enumerate(chunk.tokens, chunk.start):
                digest = extend(digest, token)
                index, offset = divmod(position, PAGE_TOKENS)
                pool.cells[chunk.pages[index], offset] = token, digest
            row[digest % VOCABULARY] = 1
            self.computed += len(chunk.tokens)
        return torch.from_numpy(logits[[chunk.wants_logits for chunk in chunks]])


class Job:
    def __init__(self, engine, prompt, max_tokens, scope):
        self.prompt, self.max_tokens = list(prompt), max_tokens
        self.sequence = Sequence(
            np.array(prompt, np.int32),
            max_tokens=max_tokens,
            end_tokens=frozenset(),
            sampler=Sampler(Sampling(temperature=0)),
            scope=scope,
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
    def __init__(self, pages, **limits):
        self.model = DigestModel()
        self.engine = Engine(Runner(self.model, pages), Limits(**limits))
        self.cache, self.scheduler = self.engine.cache, self.engine.scheduler
        self._jobs = []  # a job that nobody refers to would be collected, and so aborted

    def submit(self, prompt, max_tokens=1, scope=EVERYTHING):
        self._jobs.append(Job(self.engine, prompt, max_tokens, scope))
        return self._jobs[-1]

    async def step(self):
        busy = await self.engine.step()
        self.cache.audit()
        return busy

    async def finish(self):
        while await self.step():
            pass
        assert not self.scheduler.waiting
        assert self.cache.tree.locked == 0

    async def run(self, prompt, max_tokens=1, scope=EVERYTHING):
        job = self.submit(prompt, max_tokens, scope)
        await self.finish()
        assert job.is_right
        return job


def words(first, count):
    """Tokens that share nothing with those of another `first`."""
    return [first, *(index % 100 for index in range(count - 1))]
