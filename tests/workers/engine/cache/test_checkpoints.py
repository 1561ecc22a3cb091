"""Where a model with a window or a recurrent state can resume."""

import pytest

from radix_cache import STATE, WINDOW
from tests.workers.engine.bench import Bench, words
from tests.workers.engine.cache.parts import reuse

TIGHT_WINDOW = {"window": 20, "window_pages": 30}  # no room for windows that nobody asked for

both_kinds = pytest.mark.parametrize("kind", [TIGHT_WINDOW, {"states": 24}], ids=[WINDOW, STATE])


@both_kinds
async def test_turn_two_hits_though_the_template_rewrites_the_last_turn(kind):
    bench, history = Bench(pages=64, **kind), words(1, 400)
    await bench.run([*history, 900, 901, 902], 60, reuse(header=400))
    assert (await bench.run([*history, 903, 904])).cached == 400


@both_kinds
async def test_the_next_turn_resumes_after_the_reply(kind):
    bench = Bench(pages=64, **kind)
    first = await bench.run(words(1, 300), 200)
    assert (await bench.run([*first.prompt, *first.reply, 900])).cached == 499


@both_kinds
@pytest.mark.parametrize("static", [{"protect": 101}, {"limit": 101}])
async def test_a_static_prefix_hits_at_its_second_use(kind, static):
    bench = Bench(pages=64, **kind)
    await bench.run([*words(1, 101), *words(2, 400)], reuse=reuse(**static))
    assert (await bench.run([*words(1, 101), 900], reuse=reuse(**static))).cached == 101


@both_kinds
async def test_where_two_prompts_branched_a_third_can(kind):
    bench, document = Bench(pages=128, **kind), words(1, 150)
    cached = [(await bench.run([*document, *words(n, 320)])).cached for n in (900, 901, 902)]
    assert cached == [0, 0, 150]


@both_kinds
async def test_a_long_prompt_can_be_resumed_at_intervals(kind):
    bench, document = Bench(pages=128, **kind), words(1, 1500)
    await bench.run(document)
    assert (await bench.run([*document[:1200], 900])).cached == 1024


async def test_a_window_pool_with_room_resumes_at_any_token():
    bench, document = Bench(pages=256, window=20), words(1, 700)
    await bench.run(document)
    assert (await bench.run([*document[:333], 900])).cached == 333


async def test_a_dropped_window_falls_back_to_the_longest_usable_prefix():
    bench, static = Bench(pages=512, **TIGHT_WINDOW), reuse(protect=50)
    for _ in range(2):
        first = last = await bench.run(words(1, 200), reuse=static)
    for _ in range(12):  # each keeps the path, and pushes out the windows of earlier turns
        last = await bench.run([*last.prompt, *words(900, 60)])
    assert (await bench.run([*first.prompt, 901])).cached == 50
    assert (await bench.run([*last.prompt, 901])).cached == len(last.prompt)


async def test_a_prompt_far_longer_than_the_window_pool_is_served():
    bench = Bench(pages=160, **TIGHT_WINDOW)
    await bench.run(words(1, 2200), 150)
    assert bench.scheduler.preemptions == 0


async def test_an_idle_cache_merges_a_conversation_and_keeps_its_marks():
    bench, marked = Bench(pages=16), reuse(marks=((7, 10), (8, 40)))
    for length in (20, 40, 60):
        await bench.run(words(1, length), reuse=marked)
    before = bench.cache.marks.everything()
    assert bench.cache.tree.node_count > 1
    bench.cache.idle()
    assert (bench.cache.tree.node_count, bench.cache.marks.everything()) == (1, before)
    bench.cache.flush(None)
    assert bench.cache.marks.everything() == ()
