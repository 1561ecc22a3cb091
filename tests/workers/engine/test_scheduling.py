"""Who runs in each step, and what happens when pages run out."""

import asyncio

import pytest

from tests.workers.engine.bench import POISON, Bench, words
from workers.engine.cache.scope import Scope
from workers.engine.errors import RequestError
from workers.engine.scheduling.scheduler import chunk_sizes


@pytest.mark.parametrize("own", [5, 200])
async def test_a_burst_with_one_new_prefix_prefills_it_once(own):
    bench = Bench(pages=200, prefill_tokens=64)
    jobs = [bench.submit(words(1, 203) + words(900 + n, own), 3) for n in range(8)]
    await bench.finish()
    assert [job.cached for job in jobs] == [0] + [203] * 7
    assert bench.model.computed == 203 + 8 * (own + 2)
    assert all(job.is_right for job in jobs)


async def test_a_burst_goes_on_when_its_leader_is_aborted():
    bench = Bench(pages=64, prefill_tokens=64)
    leader, follower = (bench.submit([*words(1, 200), 900 + n]) for n in range(2))
    await bench.step()
    leader.abort()
    await bench.finish()
    assert follower.is_right
    assert follower.cached == 64


async def test_a_request_that_does_not_fit_waits_and_holds_nothing():
    bench = Bench(pages=10)
    await bench.run(words(1, 20))
    bench.submit(words(2, 90), 5)
    await bench.step()
    before = bench.cache.tree.snapshot()
    late = bench.submit(words(1, 100))
    await bench.step()
    assert list(bench.scheduler.waiting) == [late.sequence]
    assert bench.cache.tree.snapshot() == before  # nothing was locked, hit or evicted for it
    await bench.finish()
    assert late.is_right
    assert late.cached == 20


@pytest.mark.parametrize("options", [{}, {"scope": Scope()}], ids=["kept", "not kept"])
async def test_a_preempted_request_resumes_and_counts_no_hit(options):
    bench = Bench(pages=8)
    old, young = (bench.submit(words(n, 20), 80, **options) for n in (1, 2))
    while young.sequence not in bench.scheduler.waiting or not young.reply:
        assert await bench.step()
    await bench.finish()
    assert old.is_right
    assert young.is_right
    assert young.cached == bench.scheduler.cached_tokens == 0
    assert bench.scheduler.prompt_tokens == 40


async def test_decodes_and_short_prompts_move_during_a_long_prefill():
    bench = Bench(pages=100, prefill_tokens=64)
    decoding = bench.submit(words(1, 5), 50)
    await bench.step()
    long = bench.submit(words(2, 1000))
    await bench.step()
    short = bench.submit(words(3, 30))
    await bench.step()
    assert (len(decoding.reply), len(short.reply), long.sequence.computed) == (3, 1, 64 + 34)


def test_short_prompts_cannot_starve_the_oldest():
    assert chunk_sizes([1000, 1, 40, 30, 50], budget=64) == [16, 1, 18, 30, 0]


@pytest.mark.parametrize("mid_step", [False, True])
@pytest.mark.parametrize("steps", range(8))
async def test_an_abort_at_any_step_leaves_the_books_right(steps, mid_step):
    bench = Bench(pages=16, prefill_tokens=16)
    await bench.run(words(1, 21))
    job = bench.submit(words(1, 75), 10)
    for _ in range(steps):
        await bench.step()
    step = asyncio.create_task(bench.step())
    if mid_step:
        await asyncio.sleep(0)
    job.abort()
    await step
    await bench.finish()
    await bench.run(words(1, 75), 10)


async def test_a_full_queue_refuses_with_429():
    bench = Bench(pages=16, waiting=2)
    for n in range(2):
        bench.submit(words(n, 5))
    with pytest.raises(RequestError) as refusal:
        bench.submit(words(3, 5))
    assert refusal.value.status == 429


async def test_a_request_that_breaks_the_model_fails_alone():
    bench = Bench(pages=16)
    before, bad, after = (bench.submit([n, 2, 3], 4) for n in (1, POISON, 3))
    await bench.finish()
    assert before.is_right
    assert after.is_right
    with pytest.raises(RequestError) as failure:
        await bad.next_output()
    assert failure.value.status == 500


async def test_requests_that_outlast_a_shutdown_are_told_so():
    bench = Bench(pages=16, running=1, prefill_tokens=16)
    jobs = [bench.submit(words(n, 40)) for n in range(2)]
    await bench.step()
    bench.engine.fail_all("Stopped.")
    await bench.finish()
    for job in jobs:
        with pytest.raises(RequestError, match="Stopped"):
            await job.next_output()
