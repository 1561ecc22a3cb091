import asyncio

import pytest

from bus.catalog import Catalog
from bus.codec import ignored
from bus.link import BusError, Link
from bus.presence import WorkerHeartbeat
from bus.secret import Secret
from bus.topics import CATALOG, Heartbeats, Stream
from tests.parts import eventually

NUMBERS = Stream("test:numbers", int, max_entries=3)
STRANGER = Secret("another secret altogether")


async def test_a_follower_replays_what_is_kept_then_gets_the_rest(link):
    for number in range(5):
        await link.publish(NUMBERS, [number])
    batches = link.follow(NUMBERS, replay=True)
    assert [await anext(batches) for _ in range(3)] == [[2], [3], [4]]
    await link.publish(NUMBERS, [5, 6])
    assert await anext(batches) == [5, 6]


async def test_a_follower_without_replay_skips_the_past(link):
    await link.publish(NUMBERS, [0])
    first = asyncio.ensure_future(anext(link.follow(NUMBERS, replay=False)))

    async def heard():
        await link.publish(NUMBERS, [1])
        return first.done()

    await eventually(heard)
    assert first.result() == [1]


async def test_a_follower_outlasts_a_redis_that_comes_back_empty(own_redis, secret):
    async with Link(own_redis.url, secret) as link:
        # An id far in the future, as a Redis with a fast clock leaves behind.
        entry = {b"m": link.codec.encode(NUMBERS.key, [1])}
        await link.redis.xadd(NUMBERS.key, entry, id="99999999999999-0")
        batches = link.follow(NUMBERS, replay=True)
        assert await anext(batches) == [1]
        waiting = asyncio.ensure_future(anext(batches))
        own_redis.stop()
        with pytest.raises(BusError):
            await link.publish(NUMBERS, [2])
        own_redis.start()
        await link.publish(NUMBERS, [3])
        assert await waiting == [3]


async def test_what_another_secret_signed_is_ignored_and_counted(link, redis_url):
    roster = Heartbeats("test:workers", WorkerHeartbeat, lifetime_seconds=60)
    before = ignored["unsigned"]
    async with Link(redis_url, STRANGER) as stranger:
        await stranger.publish(CATALOG, [Catalog(version="forged")])
        await stranger.announce(roster, "a", WorkerHeartbeat(name="a", host="h"))
    assert await link.latest(CATALOG) is None
    assert await link.present(roster) == []
    assert ignored["unsigned"] == before + 2


async def test_a_message_copied_to_another_topic_is_ignored(link):
    await link.redis.xadd(NUMBERS.key, {b"m": link.codec.encode("test:other", [1])})
    assert await link.latest(NUMBERS) is None


async def test_a_heartbeat_lasts_until_it_expires_or_is_withdrawn(link):
    lasting = Heartbeats("test:workers", WorkerHeartbeat, lifetime_seconds=60)
    brief = Heartbeats("test:workers", WorkerHeartbeat, lifetime_seconds=0.05)
    beats = {name: WorkerHeartbeat(name=name, host="h") for name in "abc"}
    await link.announce(lasting, "a", beats["a"])
    await link.announce(lasting, "b", beats["b"])
    await link.announce(brief, "c", beats["c"])
    await link.withdraw(lasting, "b")

    async def only_the_first():
        return await link.present(lasting) == [beats["a"]]

    await eventually(only_the_first)


@pytest.mark.parametrize("turns", range(1, 12))
async def test_a_call_ends_whenever_it_is_cancelled(link, turns):
    async def publish_a_few():
        for _ in range(50):
            await link.publish(NUMBERS, [0])

    await link.publish(NUMBERS, [0])
    task = asyncio.create_task(publish_a_few())
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    await link.publish(NUMBERS, [turns])
    assert await link.latest(NUMBERS) == turns
