"""Random traffic under memory pressure: replies, page counts and reports all stay exact."""

import asyncio
import gc
import random
import time
from collections import Counter

import pytest

from bus.cache import Flow
from radix_cache import COMPRESSED, FULL, STATE, WINDOW, Prefix
from tests.workers.engine.bench import (
    COUNTING,
    EVERYTHING,
    POISON,
    Bench,
    Job,
    expected_reply,
    words,
)
from tests.workers.engine.report_follower import ReportFollower, unpack
from workers.engine import runner
from workers.engine.cache.reuse_limits import ReuseLimits

MODELS = {
    "full": {},
    "window": {"window": 20},
    "state": {"states": 8},
    "window and state": {"window": 5, "states": 12},
    "window and compressed": {"window": 8, "ratio": 4},
}
FLOWS = [*[Flow()] * 3, Flow(user=1), Flow(tenant="b"), Flow("interactive"), Flow("batch")]
OURS = "workers.", "radix_cache."
LOWER_TIER = {FULL: 160, WINDOW: 96, STATE: 6, COMPRESSED: 24}


def random_prompt(rng, earlier):
    base = rng.choice(earlier[-8:]).sequence.tokens.tolist() if earlier else []
    prompt = [token for token in base if token != POISON]
    prompt = prompt[: rng.choice([len(base), rng.randint(0, len(base))])]
    endings = [
        rng.choices(range(3), k=rng.randint(1, 30)),
        [*COUNTING[: rng.randint(1, 20)], COUNTING[0]],  # a reply that copies, up to a point
        [POISON],
    ]
    if earlier and rng.random() < 0.15:
        return rng.choice(earlier[-8:]).prompt
    return prompt + rng.choices(endings, [20, 10, 1])[0]


@pytest.mark.parametrize(
    ("tiers", "queued"),
    [((), False), (("host",), True), (("host", "disk"), False)],
    ids=["cpu", "gpu+host", "cpu+host+disk"],
)
@pytest.mark.parametrize("model", MODELS)
async def test_soak(model, tiers, queued, tmp_path):
    rng = random.Random(f"{model}{tiers}")
    config = dict.fromkeys(tiers, LOWER_TIER) | {"folder": tmp_path}
    bench = Bench(
        pages=rng.choice([6, 12, 24]),
        config=config | {"eviction": rng.choice(["lru", "adaptive"])},
        max_prefill_tokens=rng.choice([8, 40]),
        queued=queued,
        max_running=6,
        max_draft_tokens=7,
        **MODELS[model],
    )
    follower, capacity = ReportFollower(bench.cache), bench.cache.capacity
    jobs, aborted = [], set()
    for _ in range(400):
        if len(bench.scheduler.waiting) < 4 and rng.random() < rng.choice([0.1, 0.6]):
            prompt = random_prompt(rng, jobs)[: capacity - 1]
            marks_reused = rng.choice([None] * 4 + [0, 3])
            reuse = follower.reuse(prompt, rng.choice([1, 1, 1, 2]), marks_reused)
            most = rng.randint(1, min(30, capacity - len(prompt)))
            flow = rng.choice(FLOWS)
            jobs.append(first := bench.submit(prompt, most, reuse, flow=flow))
            for _ in range(rng.choice([0, 0, 0, 2])):
                jobs.append(bench.submit(prompt, most, reuse, flow=flow, parent=first))
        step = asyncio.create_task(bench.step())
        await asyncio.sleep(0)  # what follows happens while the model runs
        if jobs and rng.random() < 0.1:
            aborted.add(victim := rng.choice(jobs[-5:]))
            victim.abort()
        if rng.random() < 0.01:
            bench.cache.flush(rng.choice([None, "1"]))
        await step
        if rng.random() < 0.2:
            follower.check()
    await bench.finish()

    for job in jobs:
        assert job.reply == expected_reply(job.prompt, len(job.reply))
        assert job in aborted or POISON in job.prompt or len(job.reply) == job.max_tokens
    assert bench.scheduler.cached_tokens > 0
    bench.cache.flush(None)
    assert follower.check() == set()
    await bench.run(words(1, capacity - 1))  # every page came back


@pytest.mark.parametrize("model", ["full", "window and state"])
async def test_nothing_of_a_request_outlives_it(model, caplog):
    caplog.set_level("CRITICAL", "workers.engine.runner")  # captured tracebacks hold requests
    rng = random.Random(0)
    bench = Bench(pages=12, config={"host": LOWER_TIER}, max_draft_tokens=7, **MODELS[model])
    follower = ReportFollower(bench.cache)

    async def objects_after(requests):
        jobs = []
        for _ in range(requests):
            prompt = random_prompt(rng, jobs)[:150]
            jobs.append(Job(bench.engine, prompt, 4, follower.reuse(prompt, 1, None)))
            await bench.engine.step()
            if rng.random() < 0.3:
                rng.choice(jobs[-3:]).abort()
        await bench.finish()
        while jobs:
            jobs.pop().abort()
        bench.cache.flush(None)
        await bench.step()
        follower.check()
        follower.prefixes.clear()
        gc.collect()
        alive = Counter(map(type, gc.get_objects()))
        return Counter(
            {kind: n for kind, n in alive.items() if str(kind.__module__).startswith(OURS)}
        )

    before = await objects_after(30)
    assert before
    assert (await objects_after(120) - before).total() < 10


async def test_a_mark_is_held_from_the_first_token_until_its_last_token_is_evicted():
    bench = Bench(pages=4)
    follower, prompt = ReportFollower(bench.cache), words(1, 60)
    reuse = follower.reuse(prompt, 1, None)
    bench.submit(prompt, 3, reuse)
    await bench.step()
    assert follower.check() == {mark for mark, _ in reuse.marks}
    await bench.finish()
    await bench.run(words(2, 30))
    left = bench.cache.tree.match(Prefix(prompt, reuse.namespace)).length
    assert 0 < left < 49
    assert follower.check() == {mark for mark, depth in reuse.marks if depth <= left}


async def test_marks_stay_bounded_when_prompts_differ_only_in_their_marks():
    bench = Bench(pages=2)
    for unique in range(100):
        await bench.run(
            words(1, 10), reuse=ReuseLimits("a:a", EVERYTHING.limit, marks=((unique, 5),))
        )
    assert sorted(unpack(c)[0] for c in bench.cache.marks.everything()) == list(range(68, 100))


async def test_no_chunk_follows_one_that_failed_at_its_launch(monkeypatch):
    """However late the results thread is."""
    deliver = runner._deliver
    monkeypatch.setattr(runner, "_deliver", lambda *given: (time.sleep(0.02), deliver(*given)))
    bench = Bench(pages=8, max_prefill_tokens=8, queued=True)
    bench.submit([POISON, *words(1, 30)])
    await bench.finish()
    await bench.run(words(2, 30), 3)
