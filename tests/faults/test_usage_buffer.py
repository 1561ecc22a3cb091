"""Whatever happens to Redis and control, each record is stored, or counted as dropped."""

import random
from contextlib import suppress

import pytest

from bus.link import BusError
from bus.topics import USAGE
from bus.usage import UsageRecord
from gateway.telemetry import usage
from gateway.telemetry.usage import UsageBuffer


class Scenario:
    """A gateway's buffer, a real Redis, and a control that keeps the ids it has stored."""

    def __init__(self, link, rng, max_records):
        self.link, self.rng = link, rng
        self.buffer = UsageBuffer("gateway", max_records)
        self.made, self.stored = 0, set()

    async def serve(self):
        for _ in range(self.rng.randrange(8)):
            usual = {"at": 0, "dev_key": 1, "tenant": "t", "api": "", "model": "", "status": 200}
            self.buffer.add(UsageRecord(request_id=str(self.made), **usual))
            self.made += 1

    async def deliver(self):
        await self.buffer.deliver(self.link)

    async def deliver_while_writes_are_refused(self):
        await self.link.redis.config_set("min-replicas-to-write", 1)
        try:
            with suppress(BusError):
                await self.deliver()
        finally:
            await self.link.redis.config_set("min-replicas-to-write", 0)

    async def store_and_crash(self):
        entries = await self.link.oldest(USAGE, self.rng.randrange(1, 4))
        self.stored.update(record.request_id for _, batch in entries for record in batch)
        return entries

    async def store(self):
        if entries := await self.store_and_crash():
            await self.link.delete(USAGE, [entry_id for entry_id, _ in entries])

    async def empty_redis(self):
        await self.link.redis.flushall()


@pytest.mark.parametrize("max_records", [12, 10_000])
@pytest.mark.parametrize("seed", range(6))
async def test_no_record_is_lost_unseen(link, monkeypatch, seed, max_records):
    monkeypatch.setattr(usage, "BATCH_RECORDS", 3)
    monkeypatch.setattr(usage, "FULL_STREAM_ENTRIES", 8)
    story = Scenario(link, rng := random.Random(seed), max_records)
    usual = [story.serve, story.deliver, story.store]
    mishaps = [story.deliver_while_writes_are_refused, story.store_and_crash, story.empty_redis]
    for step in rng.choices(usual * 3 + mishaps, k=150):
        await step()
        assert story.buffer.kept <= max_records
    while story.buffer.kept or await link.length(USAGE):
        await story.deliver()
        await story.store()

    assert story.made - len(story.stored) <= story.buffer.dropped
    assert bool(story.buffer.dropped) == (story.made > max_records)
