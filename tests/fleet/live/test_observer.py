"""The observer mirrors hosted engines, estimates outside ones, and tells the websocket."""

import json
import time
from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect
from websockets.sync.client import connect

from bus.cache import Answered, Chain, Dispatched, Restarted, TreeReport
from bus.misses import CandidateScore, MissEvidence
from bus.topics import INDEX, MISS_EVIDENCE
from fleet.live import frame_queue, observer
from fleet.live.tree_mirrors import TreeMirrors
from tests.fleet.control import (
    OUTSIDE,
    TOKEN,
    ReportingEngine,
    bus,
    event,
    gateway_sees,
    node,
    worker_runs,
)
from tests.parts import wait_for

pytestmark = pytest.mark.usefixtures("background")


def watch(server):
    url, proof = f"ws://127.0.0.1:{server.port}/ws/cache", {"Authorization": f"Bearer {TOKEN}"}
    return connect(url, additional_headers=proof, proxy=None, max_queue=None)


def frames(socket):
    while True:
        yield json.loads(socket.recv(30))


def shape(api, url):
    nodes = api.trees().get(url, {"nodes": []})["nodes"]
    return {each["node_id"]: (each["parent"], each["tokens"]) for each in nodes}


@pytest.fixture
def engine(api, background):
    engine = ReportingEngine().join(node(1))
    wait_for(lambda: shape(api, engine.url))
    return engine


def test_the_tree_follows_reports_and_counts_only_the_device(api, engine):
    engine.report(node(2, tokens=40), node(1, 2, 60), node(3, 2, 7), node(4, 2, 9, tier="host"))
    engine.report(removed=(3,))
    wait_for(lambda: shape(api, engine.url) == {2: (None, 40), 1: (2, 60), 4: (2, 9)})
    tree = api.trees()[engine.url]
    assert (tree["exact"], tree["used_tokens"], tree["capacity_tokens"]) == (True, 100, 1000)
    engine.report(node(2, tokens=40, retention="pinned"), node(4, 2, 9, tier="disk"))
    wait_for(lambda: api.trees()[engine.url]["disk_tokens"] == 9)
    tree = api.trees()[engine.url]
    assert (tree["used_tokens"], tree["host_tokens"], tree["pinned_tokens"]) == (100, 0, 40)


def test_a_gap_brings_a_snapshot(server, api, engine):
    with watch(server) as socket:
        next(frames(socket))
        engine.sequence += 1
        engine.report(node(3, parent=2))
        engine.answer_snapshot_request(node(2), node(3, parent=2))
        again = next(frames(socket))
    assert again["type"] == "snapshot"
    assert again["endpoints"] == api.get("cache/tree")["endpoints"]
    assert shape(api, engine.url) == {2: (None, 100), 3: (2, 100)}


def test_a_restarted_engine_starts_empty(api, engine):
    engine.boot_id, engine.sequence = "second", 0
    engine.report(node(7))
    wait_for(lambda: shape(api, engine.url) == {7: (None, 100)})


def test_an_engine_that_left_disappears(api, engine, monkeypatch):
    monkeypatch.setattr(observer, "_GRACE_SECONDS", 0.1)
    worker_runs("worker")
    wait_for(lambda: api.trees() == {})


def test_joining_in_mid_flow_loses_and_doubles_nothing(server, api, engine):
    def grow():
        for node_id in range(2, 200):
            engine.report(node(node_id), events=(event("insert", node_id),))

    with ThreadPoolExecutor(1) as thread:
        thread.submit(grow)
        wait_for(lambda: len(shape(api, engine.url)) > 5)
        with watch(server) as socket:
            seen = [each["node_id"] for each in next(frames(socket))["endpoints"][0]["nodes"]]
            while len(seen) < 199:
                seen += [each["node_id"] for each in next(frames(socket))["events"]]
    assert seen == list(range(1, 200))


def serve(request_id, hashes, cached_tokens):
    chain = Chain("acme", array("q", hashes).tobytes(), array("q", [100] * len(hashes)).tobytes())
    shared = {"request_id": request_id, "gateway": "g", "endpoint": OUTSIDE, "at": time.time()}
    counts = {"prompt_tokens": 100 * len(hashes), "cached_tokens": cached_tokens}
    events = [
        Dispatched(**shared, chain=chain, capacity_tokens=400),
        Answered(**shared, **counts, counted_for="acme"),
    ]
    bus(lambda link: link.publish(INDEX, events))


def test_an_outside_engine_is_estimated_from_what_it_was_sent(server, api):
    serve("before it was shown", [1, 2, 3], 0)
    gateway_sees()
    wait_for(lambda: shape(api, OUTSIDE))
    with watch(server) as socket:
        next(frames(socket))
        serve("branches", [1, 4, 5], 100)
        events = next(frames(socket))["events"]
    assert {"split", "hit", "insert", "evict"} == {each["kind"] for each in events}
    assert {(each["endpoint"], each["tenant"]) for each in events} == {(OUTSIDE, "acme")}
    tree = api.trees()[OUTSIDE]
    assert (tree["exact"], tree["destination"], tree["cached_tokens"]) == (False, "gpus", 100)
    assert 300 <= tree["used_tokens"] == sum(each["tokens"] for each in tree["nodes"]) <= 400
    bus(lambda link: link.publish(INDEX, [Restarted(endpoint=OUTSIDE, at=time.time())]))
    wait_for(lambda: not shape(api, OUTSIDE))


async def test_a_stalled_browser_starts_over_and_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(frame_queue, "MAX_BACKLOG_BYTES", 2000)
    tree_mirrors = TreeMirrors()
    with tree_mirrors.subscribe() as stalled, tree_mirrors.subscribe() as reading:
        await stalled.next_frame()
        await reading.next_frame()
        for number in range(100):
            known = {"endpoint": "e", "boot_id": "b", "at": 0, "capacity_tokens": 1}
            tree_mirrors.apply(
                TreeReport(**known, sequence=number, nodes=(node(number),)), exact=True
            )
            assert json.loads(await reading.next_frame())["type"] == "events"
        assert len(json.loads(await stalled.next_frame())["endpoints"][0]["nodes"]) == 100


def test_prefixes_that_are_evicted_and_asked_for_again_bring_a_warning(api, page):
    gateway_sees()
    page.goto("/cache/")

    def served(number):
        chain = Chain("acme", array("q", [number % 2]).tobytes(), array("q", [1000]).tobytes())
        at, here = time.time() - 10 + number, [CandidateScore(OUTSIDE, "chosen", 0)]
        counts = 1000, 0, 1, 1000
        return MissEvidence(
            str(number), at, at, OUTSIDE, chain, 0, [(0, None)], 1, *counts, None, here
        )

    bus(lambda link: link.publish(MISS_EVIDENCE, [served(number) for number in range(6)]))
    expect(page.locator("#thrash")).to_contain_text("4 requests asked for prefixes")
    expect(page.locator("#thrash")).to_contain_text("or give the engine more memory")
    assert api.trees()[OUTSIDE]["thrash"]["lost_tokens"] == 4000
