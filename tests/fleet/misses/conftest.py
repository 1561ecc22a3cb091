"""A real gateway with mock engines behind it, and the observer's verdict on each request."""

import asyncio

import pytest

from bus.topics import INDEX, MISS_EVIDENCE
from fleet.misses.history import History
from gateway.telemetry import miss_buffer
from tests.gateway.rig import Rig
from tests.parts import eventually


class Court(Rig):
    async def verdict(self, answer):
        """Judges all that was served so far, in order, and gives the verdict on this answer."""
        wanted = answer.headers["x-request-id"]

        async def everything(stream):
            return [each for _, batch in await self.link.oldest(stream, 10_000) for each in batch]

        async def published():
            await self.state.miss_evidence.deliver(self.link)
            await asyncio.sleep(0)
            return wanted in {each.request_id for each in await everything(MISS_EVIDENCE)}

        await eventually(published)
        history = History()
        for event in [*await everything(INDEX), *self.state.unsent]:
            history.apply(event)
        served = sorted(await everything(MISS_EVIDENCE), key=lambda each: each.ended_at)
        return {each.request_id: history.classify(each, 0) for each in served}[wanted]

    async def judged(self, *messages, **options):
        return await self.verdict(await self.chat(*messages, **options))

    async def reason(self, *messages, **options):
        return (await self.judged(*messages, **options)).reason


@pytest.fixture
async def rig(redis_url, secret, monkeypatch):
    monkeypatch.setattr(miss_buffer, "LINES_SHARE", 1.0)  # a loaded machine must not skip any
    async with Court(redis_url, secret) as rig:
        yield rig
