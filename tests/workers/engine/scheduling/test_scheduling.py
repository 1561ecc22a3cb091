"""Who runs in each step, and what happens when pages run out."""

import asyncio

import pytest

from bus.cache import Flow
from tests.workers.engine.bench import EVERYTHING, KINDS, POISON, Bench, words
from workers.engine.cache.reuse_limits import ReuseLimits
from workers.engine.errors import RequestError
from workers.engine.scheduling.config import chunk_sizes
from workers.engine.scheduling.queue import AGEING_TOKENS


@pytest.mark.parametrize("own", [5, 200])
async def test_a_burst_with_one_new_prefix_prefills_it_once(own):
    bench = Bench(pages=200, max_prefill_tokens=64)
    jobs = [bench.submit(words(1, 203) + words(900 + n, own), 3) for n in range(8)]
    await bench.finish()
    assert [job.cached for job in jobs] == [0] + [203] * 7
    assert bench.model.computed == 203 + 8 * (own + 2)
    assert all(job.is_right for job in jobs)


async def test_a_burst_goes_on_when_its_leader_is_aborted():
    bench = Bench(pages=64, max_prefill_tokens=64)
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


@pytest.mark.parametrize("options", [{}, {"reuse": ReuseLimits()}], ids=["kept", "not kept"])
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
    bench = Bench(pages=100, max_prefill_tokens=64)
    decoding = bench.submit(words(1, 5), 50)
    await bench.step()
    long = bench.submit(words(2, 1000))
    await bench.step()
    short = bench.submit(words(3, 10))
    await bench.step()
    assert (len(decoding.reply), len(short.reply), long.sequence.num_computed_tokens) == (
        3,
        1,
        16 + 16 - 10,
    )


def test_short_prompts_cannot_starve_the_oldest():
    assert chunk_sizes([1000, 40, 30, 50], [Flow()] * 4, budget=64) == [16, 18, 30, 0]


@pytest.mark.parametrize("mid_step", [False, True])
@pytest.mark.parametrize("steps", range(8))
async def test_an_abort_at_any_step_leaves_no_page_unaccounted(steps, mid_step):
    bench = Bench(pages=16, max_prefill_tokens=16)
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
    bench = Bench(pages=16, max_waiting=2)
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
    bench = Bench(pages=16, max_running=1, max_prefill_tokens=16)
    jobs = [bench.submit(words(n, 40)) for n in range(2)]
    await bench.step()
    bench.engine.fail_all("Stopped.")
    await bench.finish()
    for job in jobs:
        with pytest.raises(RequestError, match="Stopped"):
            await job.next_output()


async def test_the_longest_cached_prefix_is_admitted_first():
    bench = Bench(pages=64, max_running=1)
    await bench.run(words(1, 100))
    cold, short, long = (bench.submit([*words(1, n), 900]) for n in (1, 40, 100))
    await bench.step()
    assert [len(job.reply) for job in (cold, short, long)] == [0, 0, 1]
    await bench.step()
    assert [len(job.reply) for job in (cold, short, long)] == [0, 1, 1]


async def test_a_cold_request_is_not_starved_by_warm_ones():
    bench = Bench(pages=64, max_running=1)
    await bench.run(words(1, 100))
    cold = bench.submit(words(2, 10))
    overtaken = 0
    while not cold.reply:
        bench.submit([*words(1, 100), 900 + overtaken])
        await bench.step()
        overtaken += not cold.reply
    assert overtaken == -(-100 // AGEING_TOKENS)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reuse", [EVERYTHING, ReuseLimits()], ids=["kept", "not kept"])
async def test_forks_share_one_prefill(reuse, kind):
    bench = Bench(pages=64, **KINDS[kind])
    first = bench.submit(words(1, 75), 5, reuse)
    forks = [bench.submit(words(1, 75), 5, reuse, parent=first) for _ in range(3)]
    await bench.finish()
    assert all(job.is_right for job in [first, *forks])
    assert bench.model.computed == 75 + 4 * 4
    assert bench.scheduler.prompt_tokens == 75


async def test_forks_go_on_without_the_first_and_without_room_to_run_together():
    bench = Bench(pages=64, max_running=2, max_prefill_tokens=16)
    for abort in (True, False):
        first = bench.submit(words(abort, 75), 5)
        forks = [bench.submit(words(abort, 75), 5, parent=first) for _ in range(3)]
        await bench.step()
        if abort:
            first.abort()
        await bench.finish()
        assert all(fork.is_right for fork in forks)


@pytest.mark.parametrize("kind", KINDS)
async def test_an_exact_repeat_gets_its_first_token_with_no_forward_pass(kind):
    bench = Bench(pages=16, **KINDS[kind])
    await bench.run(words(1, 50), 3)
    steps = bench.model.steps
    assert (await bench.run(words(1, 50))).cached == 50
    assert bench.model.steps == steps
    await bench.run(words(1, 50), 20)
    assert bench.model.steps == steps + 19


async def test_a_repeats_first_token_waits_for_no_step_and_is_sent_once():
    bench = Bench(pages=16)
    sampled = {"temperature": 2, "seed": 1}
    first = bench.submit(words(1, 50), 4, **sampled)
    await bench.finish()
    again = bench.submit(words(1, 50), 4, **sampled)
    outputs = [await asyncio.wait_for(again.next_output(), 5)]
    await bench.finish()
    outputs += [await again.next_output() for _ in range(3)]
    assert [sampled.token for sampled, _ in outputs] == again.reply == first.reply
    assert again.cached == 50


@pytest.mark.parametrize(
    "reuse", [ReuseLimits("b:b", EVERYTHING.limit), ReuseLimits("a:a", limit=20), None]
)
async def test_a_repeat_is_computed_for_another_tenant_a_lower_reuse_limit_or_after_a_flush(reuse):
    bench = Bench(pages=16)
    await bench.run(words(1, 50))
    if reuse is None:
        bench.cache.flush(None)
    job = await bench.run(words(1, 50), reuse=reuse or EVERYTHING)
    assert bench.model.computed == 100 - job.cached >= 80
