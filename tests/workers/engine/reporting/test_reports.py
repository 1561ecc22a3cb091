"""What an engine tells the bus, and what it does when told."""

import asyncio
import json

import msgspec
import numpy as np
import pytest

from bus.cache import Flush, SendSnapshot
from bus.engine import Call
from bus.link import Link
from bus.topics import COMMANDS, FLUSHES, INDEX, TREES
from tests.messages import system, user
from tests.parts import eventually
from tests.workers.engine.parts import (
    CHAT,
    DEPLOYMENT,
    cached,
    directive,
    endless,
    grpc_call,
    prompt_tokens,
)

MESSAGES = [system("Be brief."), user("Hello")]
MARKS = [[-5, 0, None], [2**63 - 1, 1, None]]


class Watcher:
    def __init__(self, link):
        self.link = link

    async def reports(self, stream):
        return [report for _, batch in await self.link.oldest(stream, 10_000) for report in batch]

    async def nodes(self, tenant):
        nodes = {}
        for report in await self.reports(TREES):
            nodes = ({} if report.whole else nodes) | {node.node_id: node for node in report.nodes}
            for node_id in report.removed:
                del nodes[node_id]
        return [node for node in nodes.values() if node.tenant == tenant]

    async def until_tree(self, tenant, condition):
        async def met():
            return condition(await self.nodes(tenant))

        await eventually(met)
        return await self.nodes(tenant)

    async def until_report(self, stream, condition):
        async def found():
            return next(filter(condition, await self.reports(stream)), None)

        return await eventually(found)


@pytest.fixture
async def watcher(engine, secret):
    async with Link(engine.redis_url, secret) as link:
        yield Watcher(link)


def chains_of(tenant, chains):
    return [chain for chain in chains if chain.tenant == tenant]


def idle(nodes):
    return nodes and not any(node.ref_count for node in nodes)


async def test_reports_start_whole_and_are_numbered(engine, watcher):
    await watcher.until_report(TREES, lambda report: report.whole)  # or it may hold the request too
    await engine.ask(MESSAGES, directive("numbered", marks=MARKS))
    for stream in (INDEX, TREES):
        await watcher.until_report(stream, lambda report: not report.whole)
        reports = await watcher.reports(stream)
        assert reports[0].whole
        assert [report.sequence for report in reports] == list(range(len(reports)))
        assert {(r.endpoint, r.boot_id) for r in reports} == {
            (engine.status.url, engine.status.boot_id)
        }


async def test_a_prompt_is_reported_held_then_protected_then_flushed(engine, watcher):
    cache = directive("life", marks=MARKS, protect_marks=1)
    reply = await engine.ask(MESSAGES, cache)
    report = await watcher.until_report(INDEX, lambda report: chains_of("life", report.held))
    (chain,) = chains_of("life", report.held)
    assert np.frombuffer(chain.hashes, "<i8").tolist() == [-5, 2**63 - 1]
    static, question = np.frombuffer(chain.tokens, "<i8")
    assert static + question == prompt_tokens(reply)
    nodes = await watcher.until_tree("life", idle)
    assert sum(node.tokens for node in nodes) == reply["usage"]["total_tokens"] - 1

    await engine.ask(MESSAGES, cache)
    await watcher.until_tree(
        "life", lambda nodes: sum(n.tokens for n in nodes if n.retention == "protected") == static
    )

    await watcher.link.publish(FLUSHES, [Flush(destination=DEPLOYMENT, tenant="life")])
    await watcher.until_tree("life", lambda nodes: not nodes)
    await watcher.until_report(INDEX, lambda report: chains_of("life", report.dropped))
    await watcher.until_report(TREES, lambda r: any(e.reason == "flushed" for e in r.events))
    assert cached(await engine.ask(MESSAGES, cache)) == 0


async def test_a_snapshot_comes_on_request_and_a_flush_for_others_is_ignored(engine, watcher):
    await engine.ask(MESSAGES, directive("asked", marks=MARKS))
    await watcher.link.publish(FLUSHES, [Flush(destination="another"), Flush(tenant="another")])
    await watcher.link.publish(COMMANDS, [SendSnapshot(endpoint=engine.status.url)])
    await watcher.until_report(INDEX, lambda r: r.whole and chains_of("asked", r.held))
    await watcher.until_report(TREES, lambda r: r.whole and chains_of("asked", r.nodes))


@pytest.mark.parametrize("way", ["stream", "whole", "grpc"])
async def test_hanging_up_aborts_the_request(engine, watcher, way):
    body = json.dumps(endless(directive(way), stream=way != "whole")).encode()

    async def call():
        if way == "grpc":
            async with grpc_call(engine, msgspec.msgpack.encode(Call(CHAT, body))) as replies:
                return [reply async for reply in replies]
        async with engine.session() as session, session.post(CHAT, data=body) as response:
            return await response.read()

    task = asyncio.create_task(call())
    await watcher.until_tree(way, bool)
    task.cancel()
    nodes = await watcher.until_tree(way, idle)
    assert sum(node.tokens for node in nodes) < engine.status.max_model_len - 1


async def test_the_engine_serves_without_redis_and_then_reports_all(engine, engine_redis, watcher):
    engine_redis.stop()
    try:
        await engine.ask(MESSAGES, directive("outage", marks=MARKS))
        await engine.ask([user("Go on.")], max_tokens=1000, ignore_eos=True)  # outlasts a report
    finally:
        engine_redis.start()
    await watcher.until_report(INDEX, lambda r: r.whole and chains_of("outage", r.held))
    await watcher.until_report(TREES, lambda r: r.whole and chains_of("outage", r.nodes))
