"""A step is launched before the last one has ended, and no reply or cache can tell."""

import asyncio
import random

import numpy as np
import pytest

from radix_cache import Prefix
from tests.workers.engine.bench import (
    COUNTING,
    EVERYTHING,
    KINDS,
    POISON,
    Bench,
    expected_reply,
    words,
)
from workers.engine.cache.reuse_limits import ReuseLimits
from workers.engine.errors import RequestError
from workers.engine.outputs import WAKES_AT_ONCE

both_devices = pytest.mark.parametrize("queued", [False, True], ids=["cpu", "gpu"])


class NoRepeats:
    """A grammar: no token twice running, and complete after `length` of them."""

    def __init__(self, length):
        self.length, self.tokens = length, []

    def masks(self, draft):
        for last in [self.tokens[-1] if self.tokens else 999, *draft]:
            yield np.packbits(np.arange(1024) != last, bitorder="little").view(np.int32)

    def advance(self, token):
        self.tokens.append(token)
        return len(self.tokens) == self.length


def random_request(rng):
    copied = [*COUNTING[: rng.randint(2, 20)], COUNTING[0]]
    prompt = [*words(rng.randrange(3), rng.choice([1, 20, 37])), *rng.choice([copied, [7]])]
    options = rng.choice(
        [
            {},
            {"ends": {COUNTING[rng.randint(1, 12)], 4}},
            {"temperature": 0.6, "seed": rng.randrange(99), "ends": {3}},
            {"temperature": 0.4, "seed": 1, "frequency_penalty": 0.3, "repetition_penalty": 1.2},
            {"temperature": 0.5, "seed": 2, "top_logprobs": 2, "length": rng.randint(1, 25)},
        ]
    )
    return prompt, rng.randint(1, 50), options


def submit(bench, prompt, max_tokens, options, reuse=EVERYTHING):
    options = dict(options)
    grammar = NoRepeats(length) if (length := options.pop("length", 0)) else None
    return bench.submit(prompt, max_tokens, reuse, grammar=grammar, **options)


async def outputs_of(job):
    return [await job.next_output() for _ in job.reply]


@both_devices
@pytest.mark.parametrize("kind", KINDS)
async def test_replies_in_a_crowded_engine_are_those_of_one_step_at_a_time(
    kind, queued, monkeypatch
):
    monkeypatch.setattr("workers.engine.scheduling.planner._SEQUENCES_PER_DRAFT", 0)
    rng = random.Random(kind)
    requests = [random_request(rng) for _ in range(30)]
    limits = {"max_draft_tokens": 7, "rows_per_step": 99, "max_prefill_tokens": 32}
    bench, jobs = Bench(pages=8, queued=queued, **limits, **KINDS[kind]), []
    for request in requests:
        jobs.append(submit(bench, *request))
        for _ in range(rng.randrange(4)):
            await bench.step()
    await bench.finish()
    assert bench.scheduler.drafted_tokens > bench.scheduler.accepted_tokens > 0 or kind == "state"

    plain = Bench(pages=200, max_running=99)
    schedule = plain.scheduler.schedule
    plain.scheduler.schedule = lambda running: None if running else schedule(None)
    expected = [submit(plain, *request, ReuseLimits()) for request in requests]
    await plain.finish()
    for job, alone in zip(jobs, expected, strict=True):
        assert await outputs_of(job) == await outputs_of(alone)


@both_devices
@pytest.mark.parametrize("kind", KINDS)
async def test_each_decode_is_launched_while_the_one_before_runs(kind, queued):
    bench, early = Bench(pages=16, queued=queued, **KINDS[kind]), []
    launch = bench.engine.runner.launch
    bench.engine.runner.launch = lambda step, before: early.append(before) or launch(step, before)
    stops = bench.submit([COUNTING[0]], 50, ends={COUNTING[20]})
    goes_on = bench.submit(words(2, 5), 50, grammar=NoRepeats(50), temperature=1)
    await bench.finish()
    assert stops.reply == list(COUNTING[1:21])
    assert len(goes_on.reply) == 50 <= len(early) <= 52  # A state waits at its checkpoints.
    assert None not in early[3:]
    if not queued:  # A CPU knows by then that the reply has ended, and spares itself the work.
        assert bench.model.computed == 1 + 19 + 5 + 49


@both_devices
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ending", ["end token", "abort"])
async def test_a_next_turn_finds_a_reply_that_ended_with_a_step_launched(kind, queued, ending):
    bench = Bench(pages=32, queued=queued, **KINDS[kind])
    bench.submit(words(2, 5), 50)
    first = bench.submit([COUNTING[0]], 50, ends={COUNTING[20]} if ending == "end token" else ())
    while len(first.reply) < 20:
        await bench.step()
    first.abort()
    assert (await bench.run([*COUNTING[:25], 7], 3)).cached >= 20


async def test_a_request_that_breaks_a_launch_fails_alone_while_tokens_are_on_the_device():
    bench = Bench(pages=16, queued=True)
    others = [bench.submit([n, 2, 3], 20) for n in (1, 2)]
    for _ in range(5):
        await bench.step()
    bad = bench.submit([POISON], 4)
    await bench.finish()
    assert all(job.is_right for job in others)
    with pytest.raises(RequestError, match="model failed"):
        await bad.next_output()


@both_devices
async def test_a_grammar_that_breaks_fails_alone_and_leaves_no_kv(queued):
    bench, grammar = Bench(pages=16, queued=queued), NoRepeats(50)
    good, bad = bench.submit([1, 2, 3], 20), bench.submit([2], 20, grammar=grammar)
    for _ in range(5):
        await bench.step()
    grammar.masks = None
    await bench.finish()
    assert good.is_right
    await outputs_of(bad)
    with pytest.raises(RequestError, match="model failed"):
        await bad.next_output()
    assert bench.cache.tree.match(Prefix(bad.sequence.tokens, EVERYTHING.namespace)).length == 1


async def test_a_device_that_is_lost_ends_the_loop():
    bench = Bench(pages=16, queued=True)
    bench.submit([1, 2, 3], 20)
    await bench.step()
    bench.model.forward = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        await asyncio.wait_for(bench.finish(), 30)


@both_devices
async def test_every_reader_of_a_large_batch_gets_its_tokens_in_order(queued):
    bench = Bench(pages=200, queued=queued)
    jobs = [bench.submit([n], 10) for n in range(3 * WAKES_AT_ONCE)]
    seen_midway = []

    async def read(job):
        tokens = [(await job.next_output())[0].token for _ in range(2)]
        seen_midway.append(len(job.reply))
        return tokens + [(await job.next_output())[0].token for _ in range(8)]

    *replies, _ = await asyncio.gather(*map(read, jobs), bench.finish())
    assert replies == [expected_reply(job.prompt, 10) for job in jobs]
    assert max(seen_midway) <= 5  # Each step wakes a third of them at least.
