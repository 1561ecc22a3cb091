"""No tenant, key or end user keeps another waiting, and nobody starves."""

import pytest

from bus.cache import Flow
from tests.workers.engine.bench import KINDS, Bench, words
from workers.engine.errors import RequestError
from workers.engine.scheduling.admission import GRACE_STEPS
from workers.engine.scheduling.queue import MAX_PASSED_OVER

FLOODER = Flow("normal", "acme", 1, 1)
OTHERS = {
    "tenant": Flow("normal", "zeta", 2),
    "key": Flow("normal", "acme", 2),
    "end user": Flow("normal", "acme", 1, 2),
    "priority": Flow("interactive", "acme", 2),
}
INTERACTIVE, BATCH = Flow("interactive"), Flow("batch")


def flood(bench, count, flow=FLOODER, length=8, max_tokens=20):
    prompts = ([900, n, *words(1, length - 2)] for n in range(count))
    return [bench.submit(prompt, max_tokens, flow=flow) for prompt in prompts]


async def steps_until(bench, condition, most=1000):
    for steps in range(most):
        if condition():
            return steps
        await bench.step()
    raise AssertionError(f"It did not happen in {most} steps.")


def places(bench, flow):
    return sum(sequence.flow == flow for sequence in bench.scheduler.running)


@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize("limits", [{"pages": 64, "max_running": 4}, {"pages": 12}], ids=str)
async def test_beside_a_flood_another_gets_a_place_at_once(other, limits):
    bench = Bench(**limits)
    jobs = flood(bench, 24, length=30)
    for _ in range(3):
        await bench.step()
    late = bench.submit(words(2, 30), 5, flow=OTHERS[other])
    assert await steps_until(bench, lambda: late.reply) <= 2  # one step may be planned already
    await bench.finish()
    assert all(job.is_right for job in [*jobs, late])


async def test_beside_a_flood_of_large_prompts_another_waits_for_one_of_them():
    bench = Bench(pages=12)
    jobs = flood(bench, 4, length=150, max_tokens=10)
    await steps_until(bench, lambda: jobs[0].reply)
    late = bench.submit(words(2, 150), flow=OTHERS["key"])
    await steps_until(bench, lambda: late.reply)
    assert [len(job.reply) for job in jobs] == [10, 0, 0, 0]


async def test_a_short_prompt_is_prefilled_before_a_floods_shorter_ones():
    bench = Bench(pages=200, max_prefill_tokens=64)
    flood(bench, 60, length=20)
    late = bench.submit(words(2, 40), flow=OTHERS["key"])
    await bench.step()
    assert late.is_right


async def test_tenants_get_equal_places_however_many_keys_they_have():
    bench = Bench(pages=64, max_running=8)
    keys = [Flow("normal", "acme", key) for key in range(4)]
    for flow in (*keys, OTHERS["tenant"]):
        flood(bench, 8, flow)
    await bench.step()
    assert [places(bench, flow) for flow in (*keys, OTHERS["tenant"])] == [1, 1, 1, 1, 4]


async def test_with_one_place_keys_take_turns():
    bench = Bench(pages=64, max_running=1)
    first, second = (flood(bench, 3, flow, max_tokens=1) for flow in (FLOODER, OTHERS["key"]))
    for _ in range(4):
        await bench.step()
    assert [len(job.reply) for job in first + second] == [1, 1, 0, 1, 1, 0]


@pytest.mark.parametrize("kind", KINDS)
async def test_every_choice_counts_against_its_keys_share(kind):
    bench = Bench(pages=64, max_running=8, **KINDS[kind])
    jobs = []
    for n in range(2):
        first = bench.submit(words(n, 8), 30, flow=FLOODER)
        jobs += [bench.submit(words(n, 8), 30, flow=FLOODER, parent=first) for _ in range(3)]
    await steps_until(bench, lambda: places(bench, FLOODER) == 8)
    jobs += flood(bench, 8, OTHERS["key"])
    assert await steps_until(bench, lambda: places(bench, OTHERS["key"]) == 4) <= 2
    await bench.step()
    assert places(bench, FLOODER) == 4
    await bench.finish()
    assert all(job.is_right for job in jobs)


async def test_interactive_goes_before_batch_which_is_never_starved():
    bench = Bench(pages=64, max_running=1)
    (batch,) = flood(bench, 1, BATCH, max_tokens=1)
    urgent = flood(bench, 2 * MAX_PASSED_OVER, INTERACTIVE, max_tokens=1)
    await steps_until(bench, lambda: batch.reply)
    assert sum(bool(job.reply) for job in urgent) == MAX_PASSED_OVER - 1


async def test_batch_interrupts_no_interactive_reply():
    bench = Bench(pages=200, max_running=40)
    flood(bench, 40, INTERACTIVE, max_tokens=5)
    await bench.step()
    flood(bench, 1, BATCH)
    await bench.finish()
    assert bench.scheduler.preemptions == 0


async def test_a_full_queue_refuses_the_flood_and_not_the_other_key():
    bench = Bench(pages=16, max_waiting=3)
    *_, newest = flood(bench, 3)
    other = bench.submit(words(2, 5), flow=OTHERS["key"])
    with pytest.raises(RequestError) as refusal:
        await newest.next_output()
    assert refusal.value.status == 429
    await bench.finish()
    assert other.is_right


@pytest.mark.parametrize("flow", [FLOODER, OTHERS["tenant"], INTERACTIVE], ids=str)
async def test_small_requests_pass_a_large_one_which_still_gets_its_turn(flow):
    bench = Bench(pages=40)
    long = bench.submit(words(1, 100), 30, flow=FLOODER)
    await bench.step()
    large = bench.submit(words(2, 600), 5, flow=FLOODER)
    await bench.step()
    hi = bench.submit(words(3, 5), 2, flow=flow)
    assert await steps_until(bench, lambda: hi.is_right) <= 3
    assert not large.reply

    smalls = []
    while not large.reply:  # they overlap, so the pool never empties by itself
        smalls.append(bench.submit([900, len(smalls)], 6, flow=flow))
        await bench.step()
        assert len(smalls) < 60
    await bench.finish()
    assert all(job.is_right for job in [long, large, *smalls])


async def test_a_long_reply_that_passed_a_large_request_gives_way_to_it():
    bench = Bench(pages=40)
    bench.submit(words(1, 100), 10, flow=FLOODER)
    await bench.step()
    large = bench.submit(words(2, 600), 2, flow=FLOODER)
    await bench.step()
    await bench.step()
    passer = bench.submit(words(3, 50), 300, flow=OTHERS["tenant"])
    assert GRACE_STEPS < await steps_until(bench, lambda: large.reply) < GRACE_STEPS + 20
    await bench.finish()
    assert large.is_right
    assert passer.is_right
