"""Eviction demotes, and a hit loads back."""

import asyncio
import threading
from contextlib import contextmanager

import pytest

from radix_cache import FULL, Tier
from tests.workers.engine.bench import Bench, words
from tests.workers.engine.cache.parts import ROOMY, every_kind, flood, reuse, tiers_of
from tests.workers.engine.report_follower import ReportFollower

PROMPT = words(1, 70)


@contextmanager
def mover_held_up(bench):
    gate = threading.Event()
    bench.cache.copier.submit(gate.wait)
    try:
        yield
    finally:
        gate.set()


async def demoted(**options):
    bench = Bench(pages=16, config={"host": ROOMY}, **options)
    await bench.run(PROMPT)
    await flood(bench)
    assert tiers_of(bench) == {"host"}
    return bench


@every_kind
@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_an_evicted_prefix_keeps_its_marks_and_is_loaded_back(
    kind, tier, new_bench, tmp_path
):
    bench = new_bench(pages=16, config={tier: ROOMY, "folder": tmp_path}, **kind)
    follower = ReportFollower(bench.cache)
    marked = follower.reuse(PROMPT, 1, None)
    await bench.run(PROMPT, reuse=marked)
    await flood(bench)
    assert tiers_of(bench, marked.namespace) == {tier}
    assert follower.check() == {mark for mark, _ in marked.marks}
    before = bench.model.computed
    assert (await bench.run([*PROMPT, 900], reuse=marked)).cached == 70
    assert (bench.model.computed - before, tiers_of(bench, marked.namespace)) == (1, {"device"})


async def test_a_burst_loads_its_prefix_once_while_others_decode():
    bench = await demoted()
    decoding = bench.submit(words(2, 5), 20)
    with mover_held_up(bench):
        burst = [bench.submit([*PROMPT, 900 + n]) for n in range(3)]
        while len(decoding.reply) < 10:
            await bench.engine.step()
        assert len(bench.cache.fetcher.running) == 1
        assert not any(job.reply for job in burst)
    await bench.finish()
    assert [(job.cached, job.is_right) for job in burst] == [(70, True)] * 3


async def test_a_step_does_not_write_over_pages_that_are_still_being_demoted():
    bench = Bench(pages=8, config={"host": ROOMY})
    await bench.run(PROMPT)
    with mover_held_up(bench):
        bench.submit(words(2, 120))
        step = asyncio.create_task(bench.engine.step())
        await asyncio.wait([step], timeout=0.05)
        assert not step.done()
    await step
    await bench.finish()
    assert (await bench.run([*PROMPT, 900])).cached == 70


@every_kind
async def test_an_abort_during_a_load_leaves_no_lock(kind):
    bench = await demoted(**kind)
    with mover_held_up(bench):
        job = bench.submit([*PROMPT, 900])
        await bench.engine.step()
        job.abort()
        await bench.engine.step()
    await asyncio.gather(*bench.cache.fetcher.running)
    await bench.finish()
    assert (bench.cache.tree.locked, tiers_of(bench)) == (0, {"device"})


@pytest.mark.parametrize(("bytes_a_second", "cached"), [(1e3, 0), (1e12, 70)])
async def test_a_load_that_is_slower_than_prefill_is_skipped(bytes_a_second, cached):
    bench = await demoted()
    bench.cache.record_step(100_000, 100.0)
    bench.cache.copier.load_rate[Tier.HOST].record(1 << 30, (1 << 30) / bytes_a_second)
    assert (await bench.run([*PROMPT, 900])).cached == cached


async def test_a_wide_batch_of_decodes_is_not_timed_as_prefill():
    bench = Bench(pages=128)
    for token in range(40):
        bench.submit([token], 14)
    await bench.finish()
    assert bench.cache.fetcher.prefill_rate.seconds(1) is None


async def test_each_tier_passes_its_oldest_down_and_keeps_within_its_size(new_bench, tmp_path):
    bench = new_bench(
        pages=8, config={"host": {FULL: 100}, "disk": {FULL: 200}, "folder": tmp_path}
    )
    for first in range(12):
        await bench.run(words(first, 64), reuse=reuse(namespace=f"a:{first}"))
    tiers = [tiers_of(bench, f"a:{first}") for first in (0, 7, 9, 11)]
    assert tiers == [set(), {"disk"}, {"host"}, {"device"}]
    assert (tmp_path / "full.kv").stat().st_size <= 200 * 16
