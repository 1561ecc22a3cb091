"""A worker follows a mock vLLM over real sockets, and a gateway acts on what it reports."""

import stat
from pathlib import Path

import psutil
import pytest

from bus.topics import TREES
from gateway.routing.index import EstimatedIndex
from tests.gateway.rig import prose
from tests.messages import user
from tests.parts import eventually
from tests.workers.fake_program import starts
from tests.workers.hosting import placement
from tests.workers.kv_events.publishing_engine import CAPACITY
from workers.kv_events import reporter, subscription


@pytest.fixture
async def url(worker, monkeypatch):
    monkeypatch.setattr(subscription, "IDLE_SECONDS", 0.2)
    monkeypatch.setattr(reporter, "TAGS_SECONDS", 1)
    await worker.want(placement(model="publishing"))
    [engine] = await worker.reach("ready")
    await worker.served()
    return engine.status.url


async def send(rig, seed, tokens=320, **fields):
    answer = await rig.chat(user(prose(seed, 4 * tokens)), **fields)
    assert answer.status == 200
    return answer


async def reported_tokens(rig):
    nodes = {}
    for _, [report] in await rig.link.oldest(TREES, 1000):
        nodes |= {node.node_id: node.tokens for node in report.nodes}
        nodes |= dict.fromkeys(report.removed, 0)
    return sum(nodes.values())


async def test_dropped_events_are_replayed_from_private_sockets(rig, worker, url, tmp_path):
    for seed, fate in enumerate(("dropped", "sent", "dropped", "dropped")):
        await send(rig, seed, events=fate)

    async def has_all():
        return await reported_tokens(rig) == 4 * 320

    await eventually(has_all)
    assert (await worker.engines())[0].status.kv_events_id

    program = psutil.Process(starts(tmp_path)[0]["pid"])
    assert stat.S_IMODE(Path(program.cwd()).stat().st_mode) == 0o700  # noqa: ASYNC240
    assert len([each for each in program.net_connections("tcp") if each.status == "LISTEN"]) == 1


async def test_an_eviction_reaches_the_index_and_frees_the_conversations_room(rig, url):
    queue = rig.state.queues.destinations["pool"]
    await eventually(lambda: queue.counts_room)
    queue._conversations.finish = lambda turn: 600.0  # as if agents always came back
    queue.endpoints[url].pause_excess = lambda scale: None  # so only a report can free room
    await send(rig, "first", 960)
    index, working_set = rig.state.index.endpoints[url], queue.endpoints[url].working_set
    await eventually(lambda: index.tree.used > 900)
    [first] = working_set.idle

    body = {"messages": [user(prose("past the gateway", 4 * CAPACITY))]}
    async with rig.http.post(f"{url}/v1/chat/completions", json=body) as reply:
        assert reply.status == 200
    await eventually(lambda: not working_set.idle)
    assert (index.exact, index.tree.used, first.paused) == (True, 0, False)


@pytest.mark.parametrize(
    ("fates", "cause"),
    [
        (("forgotten", "sent"), "more KV events were lost than it keeps"),
        (("garbled", "sent"), "its KV events have a format that this release does not know"),
        (("untagged", "untagged"), "its KV events do not say which request stored a block"),
    ],
)
async def test_without_whole_events_the_cache_is_estimated(rig, worker, url, fates, cause):
    for fate in fates:
        await send(rig, "same", events=fate)

    async def has_given_up():
        return not (await worker.engines())[0].status.kv_events_id

    await eventually(has_given_up)
    [engine] = await worker.reach("ready")
    assert engine.status.detail == f"Its tree is estimated until it restarts, because {cause}."
    await eventually(lambda: not getattr(rig.state.index.endpoints.get(url), "exact", False))
    assert (await send(rig, "same")).cached == 320
    assert isinstance(rig.state.index.endpoints[url], EstimatedIndex)
