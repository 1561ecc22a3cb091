"""Pins and sessions."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

from bus.engine import Hold
from tests.workers.engine.bench import Bench, words
from tests.workers.engine.cache.parts import every_kind, flood, reuse
from workers.engine.errors import RequestError

STATIC = words(1, 70)


async def pin(bench, name="pin", tokens=STATIC, seconds=None):
    job = bench.submit([*tokens, 901, 902], 1, reuse(limit=len(tokens), pin=Hold(name, seconds)))
    await bench.finish()
    await job.next_output()
    return bench.cache.pinned_tokens(name)


async def cached_tokens(bench, tokens=STATIC):
    return (await bench.run([*tokens, 900])).cached


async def two_turns(bench, tokens, name="chat", seconds=600, max_tokens=1, **limits):
    turn = reuse(session=Hold(name, seconds), **limits)
    await bench.run(tokens[:5], 1, turn)
    return await bench.run(tokens, max_tokens, turn)


def retentions(bench):
    return {row.retention for row in bench.cache.tree.snapshot()}


@every_kind
async def test_a_pin_outlives_floods_and_flushes_until_it_is_removed(kind):
    bench = Bench(pages=16, **kind)
    assert await pin(bench) == 70
    await flood(bench)
    bench.cache.flush(None)
    assert retentions(bench) == {"pinned"}
    assert await cached_tokens(bench) == 70
    bench.cache.retention.unpin("pin")
    await flood(bench)
    assert await cached_tokens(bench) == 0


async def test_pinning_a_name_again_sets_its_lifetime():
    bench = Bench(pages=16)
    await pin(bench, seconds=3600)
    bench.cache.idle()
    assert bench.cache.retention.pins == {"pin": 70}
    await pin(bench, seconds=0)
    bench.cache.idle()
    bench.cache.audit()
    assert (bench.cache.retention.pins, bench.cache.tree.locked) == ({}, 0)


async def test_a_pin_past_the_share_is_refused_with_the_numbers():
    bench = Bench(pages=16)
    await pin(bench)
    numbers = "needs 60 more tokens; pins hold 70 and may hold 128"
    with pytest.raises(RequestError, match=numbers) as refusal:
        await pin(bench, "second", [*STATIC[:50], *words(2, 60)])
    assert (refusal.value.status, refusal.value.code) == (409, "pin_refused")
    assert bench.cache.retention.pins == {"pin": 70}


async def test_a_pin_past_the_share_of_a_compressed_pool_is_refused_too():
    bench, shared = Bench(pages=64, ratio=4), words(1, 491)
    for number in range(10):  # Each adds one token, which ends a group.
        await pin(bench, f"pin {number}", [*shared, number])
    with pytest.raises(RequestError, match="needs 1 more compressed slots"):
        await pin(bench, "one more", [*shared, 10])


async def test_a_pin_is_known_not_to_fit_before_it_is_computed():
    bench = Bench(pages=16)
    await pin(bench)
    second = reuse(pin=Hold("second"))
    bench.cache.check(np.array([*STATIC[:50], *words(2, 58)]), second)
    with pytest.raises(RequestError, match="needs 59 more tokens"):
        bench.cache.check(np.array([*STATIC[:50], *words(2, 59)]), second)


async def test_a_request_that_cannot_fit_beside_the_pins_is_refused():
    bench = Bench(pages=16)
    await pin(bench)
    with pytest.raises(RequestError, match="beside its pins"):
        bench.submit(words(2, 200))
    assert (await bench.run([*STATIC, *words(2, 130)])).cached == 70


async def test_a_reply_that_fills_what_the_pins_leave_ends_for_its_length():
    bench = Bench(pages=16)
    await pin(bench)
    job = bench.submit(words(2, 170), 80)
    await bench.finish()
    reasons = [(await job.next_output())[1] for _ in range(7)]
    assert reasons == [None] * 6 + ["length"]


@every_kind
async def test_a_session_is_held_between_turns_until_it_is_closed(kind):
    bench = Bench(pages=16, **kind)
    first = await two_turns(bench, [*STATIC, 901, 902], max_tokens=9, header=70)
    await flood(bench)
    assert [await cached_tokens(bench, first.prompt + first.reply), await cached_tokens(bench)] == [
        80,
        70,
    ]
    bench.cache.retention.close_session("chat")
    await flood(bench)
    assert await cached_tokens(bench) == 0


async def test_a_session_times_out_even_if_the_clock_is_set_back(monkeypatch):
    bench = Bench(pages=16)
    await two_turns(bench, STATIC)
    assert retentions(bench) == {"session"}
    later = SimpleNamespace(
        time=lambda: time.time() - 3600, monotonic=lambda: time.monotonic() + 601
    )
    monkeypatch.setattr("workers.engine.clock.time", later)
    await bench.run(STATIC, 1, reuse(session=Hold("chat", 600)))  # a first turn again
    assert retentions(bench) == {"normal"}


async def test_sessions_that_never_came_back_cost_other_chats_nothing():
    bench = Bench(pages=64)
    for n in range(17):
        turn = reuse(session=Hold(f"once-{n}", 600))
        first = bench.submit(words(900 + n, 60), 1, turn)
        bench.submit(words(900 + n, 60), 1, turn, parent=first)  # a second choice is no return
        await bench.finish()
    assert retentions(bench) == {"normal"}
    for _ in range(2):
        cached = [await cached_tokens(bench, words(n, 200)) for n in range(4)]
    assert cached == [201] * 4


@every_kind
async def test_sessions_hold_at_most_half_of_the_cache_and_the_quietest_ends(kind):
    bench = Bench(pages=64, **kind)
    for n in range(10):
        await two_turns(bench, words(900 + n, 100), f"chat-{n}")
    held = sum(row.size for row in bench.cache.tree.snapshot() if row.retention == "session")
    assert 100 <= held <= 512
    await flood(bench)
    assert await cached_tokens(bench, words(909, 100)) == 100


async def test_a_session_longer_than_the_share_is_held_from_its_head():
    bench = Bench(pages=16)
    await two_turns(bench, words(1, 200))
    await flood(bench)
    assert await cached_tokens(bench, words(1, 200)) == 128


async def test_a_session_gives_way_to_real_need_from_its_tail():
    bench = Bench(pages=16)
    await two_turns(bench, STATIC)
    await bench.run(words(2, 200))
    assert 0 < await cached_tokens(bench) < 70


async def test_a_batch_of_eviction_takes_no_more_of_a_session_than_is_needed():
    bench = Bench(pages=64, config={"session_share": 1})
    held = words(1, 63 * 16)
    await two_turns(bench, held)
    await bench.run(words(2, 32), 1)
    assert bench.cache.reusable(np.array([*held, 900]), reuse()) == 62 * 16
