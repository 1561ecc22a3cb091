"""What is reused, kept and protected."""

from dataclasses import replace

import pytest

from tests.workers.engine.bench import EVERYTHING, Bench, words
from workers.engine.cache.reuse_limits import ReuseLimits


@pytest.mark.parametrize("shared", [1, 15, 16, 17, 32, 49, 50])
async def test_a_prefix_is_reused_to_the_exact_token(shared):
    bench = Bench(pages=16)
    first = words(1, 50)
    await bench.run(first, 5)
    before = bench.model.computed
    branch = await bench.run([*first[:shared], 900, 901])
    assert (branch.cached, bench.model.computed - before) == (shared, 2)
    assert (await bench.run([*first, 902], 5)).cached == 50  # the branch did not write over it


async def test_the_reply_is_reused_by_the_next_turn():
    bench = Bench(pages=16)
    first = await bench.run(words(1, 20), 10)
    second = await bench.run([*first.prompt, *first.reply, 900])
    assert second.cached == 29  # the reply's last token was sampled, never computed


async def test_a_long_conversation_wastes_no_pages():
    bench, history = Bench(pages=8), [1]
    while len(history) < 120:
        turn = await bench.run([*history, 900], 2)
        assert turn.cached == len(history) - 1
        history = turn.prompt + turn.reply


async def test_namespaces_share_nothing():
    bench = Bench(pages=16)
    await bench.run(words(1, 40))
    assert (await bench.run(words(1, 40), reuse=replace(EVERYTHING, namespace="b:b"))).cached == 0


async def test_without_reuse_limits_the_tree_is_untouched():
    bench = Bench(pages=16)
    await bench.run(words(1, 40))
    before = bench.cache.tree.snapshot()
    assert (await bench.run(words(1, 40), 5, ReuseLimits(EVERYTHING.namespace))).cached == 0
    assert bench.cache.tree.snapshot() == before


async def test_a_limit_bounds_what_is_kept_and_what_is_reused():
    bench, limited = Bench(pages=16), replace(EVERYTHING, limit=21)
    await bench.run(words(1, 40), 5, limited)
    assert bench.cache.tree.used == 21
    await bench.run(words(1, 40), 5)
    assert (await bench.run(words(1, 40), 5, limited)).cached == 21


@pytest.mark.parametrize(("sent", "survives"), [(1, False), (2, True)])
async def test_a_static_prefix_that_recurred_outlives_a_flood(sent, survives):
    bench, reuse = Bench(pages=16), replace(EVERYTHING, protect=40)
    for question in range(sent):
        await bench.run([*words(1, 40), 900 + question], reuse=reuse)
    for unique in range(2, 40):
        await bench.run(words(unique, 70))
    assert (await bench.run([*words(1, 40), 999], reuse=reuse)).cached == (40 if survives else 0)


async def test_a_static_prefix_is_protected_even_if_evicted_before_it_recurs():
    bench, reuse = Bench(pages=16), replace(EVERYTHING, protect=40)
    cached = []
    for turn in range(4):
        cached.append((await bench.run([*words(1, 40), 900 + turn], reuse=reuse)).cached)
        for unique in range(2, 8):
            await bench.run(words(10 * turn + unique, 70))
    assert cached == [0, 0, 40, 40]


async def test_a_prefix_scattered_over_too_many_pages_is_computed_afresh():
    bench, trunk = Bench(pages=8), words(1, 12)
    for length in range(1, 7):  # each branch leaves one more token of the trunk in a new page
        await bench.run([*trunk[:length], 900])
    job = await bench.run([*trunk, *words(2, 110)], 3)
    assert job.cached == 0


async def test_flush_spares_other_tenants_and_running_requests():
    bench = Bench(pages=16)
    await bench.run(words(1, 20))
    await bench.run(words(2, 30), reuse=replace(EVERYTHING, namespace="b:b"))
    running = bench.submit(words(3, 10), 5)
    await bench.step()
    bench.cache.flush("a")
    assert bench.cache.tree.used == 30 + 10
    await bench.finish()
    assert running.is_right
