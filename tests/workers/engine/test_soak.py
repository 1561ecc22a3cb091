"""Random traffic under memory pressure: replies, books and reports all stay exact."""

import asyncio
import random
import sys

import numpy as np
import pytest

from radix_cache import Prefix
from tests.workers.engine.bench import EVERYTHING, Bench, expected_reply, words
from workers.engine.cache.scope import Scope


def unpack(chain):
    return np.frombuffer(chain.hashes, "<i8").tolist()


class Onlooker:
    """Follows the changes, as a gateway and the console do."""

    def __init__(self, cache):
        self.cache = cache
        self.prefixes = {}  # of every mark that was ever sent
        self.marks, self.nodes = set(), {}

    def scope(self, prompt, tenant, marks_reused):
        namespace = f"x:{tenant}"
        marks = []
        for depth in range(7, len(prompt) + 1, 7):
            marks.append((hash((tenant, *prompt[:depth])), depth))
            self.prefixes[marks[-1][0]] = Prefix(prompt[:depth], namespace)
        limit = sys.maxsize if marks_reused is None else 7 * marks_reused
        return Scope(namespace, limit, protect=7, marks=tuple(marks[:marks_reused]))

    def catch_up(self):
        dropped, held = self.cache.marks.changes()
        for gone in map(tuple, map(unpack, dropped)):
            self.marks = {path for path in self.marks if path[: len(gone)] != gone}
        for path in map(tuple, map(unpack, held)):
            self.marks |= {path[: n + 1] for n in range(len(path))}
        changes = self.cache.journal.changes(whole=False)
        self.nodes |= {node.node_id: node for node in changes.nodes}
        for node_id in changes.removed:
            del self.nodes[node_id]

    def check(self):
        self.catch_up()
        tree = self.cache.tree
        assert {n.node_id: (n.parent, n.tokens, n.ref_count) for n in self.nodes.values()} == {
            row.node_id: (row.parent, row.size, row.ref_count) for row in tree.snapshot()
        }
        told = {path[-1] for path in self.marks}
        assert told == {mark for chain in self.cache.marks.everything() for mark in unpack(chain)}
        whole = {mark for mark, p in self.prefixes.items() if tree.match(p).length == len(p)}
        assert told <= whole
        return told


@pytest.mark.parametrize("seed", range(6))
async def test_soak(seed):
    rng = random.Random(seed)
    bench = Bench(pages=rng.choice([6, 12, 24]), prefill_tokens=rng.choice([8, 40]), running=6)
    onlooker, capacity = Onlooker(bench.cache), bench.cache.capacity
    jobs, aborted = [], set()
    for _ in range(500):
        if len(bench.scheduler.waiting) < 4 and rng.random() < 0.4:
            base = rng.choice(jobs[-8:]).sequence.tokens.tolist() if jobs else []
            prompt = base[: rng.choice([len(base), rng.randint(0, len(base))])]
            prompt = (prompt + rng.choices(range(3), k=rng.randint(1, 30)))[: capacity - 1]
            scope = onlooker.scope(
                prompt, rng.choice([1, 1, 1, 2]), rng.choice([None] * 4 + [0, 3])
            )
            jobs.append(
                bench.submit(prompt, rng.randint(1, min(30, capacity - len(prompt))), scope)
            )
        step = asyncio.create_task(bench.step())
        await asyncio.sleep(0)  # what follows happens while the model runs
        if jobs and rng.random() < 0.1:
            aborted.add(victim := rng.choice(jobs[-5:]))
            victim.abort()
        if rng.random() < 0.01:
            bench.cache.flush(rng.choice([None, "1"]))
        await step
        if rng.random() < 0.2:
            onlooker.check()
    await bench.finish()

    for job in jobs:
        assert job.reply == expected_reply(job.prompt, len(job.reply))
        assert job in aborted or len(job.reply) == job.max_tokens
    assert bench.scheduler.cached_tokens > 0
    bench.cache.flush(None)
    assert onlooker.check() == set()
    await bench.run(words(1, capacity - 1))  # every page came back


async def test_a_mark_is_held_from_the_first_token_until_its_last_token_is_evicted():
    bench = Bench(pages=4)
    onlooker, prompt = Onlooker(bench.cache), words(1, 60)
    scope = onlooker.scope(prompt, 1, None)
    bench.submit(prompt, 3, scope)
    await bench.step()
    assert onlooker.check() == {mark for mark, _ in scope.marks}
    await bench.finish()
    await bench.run(words(2, 30))
    left = bench.cache.tree.match(Prefix(prompt, scope.namespace)).length
    assert 0 < left < 49
    assert onlooker.check() == {mark for mark, depth in scope.marks if depth <= left}


async def test_marks_stay_bounded_when_prompts_differ_only_in_their_marks():
    bench = Bench(pages=2)
    for unique in range(100):
        await bench.run(words(1, 10), scope=Scope("a:a", EVERYTHING.limit, marks=((unique, 5),)))
    assert sorted(unpack(c)[0] for c in bench.cache.marks.everything()) == list(range(68, 100))
