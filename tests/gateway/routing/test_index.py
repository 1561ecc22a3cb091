"""The index follows what engines report, and corrects itself where they report little."""

import random
import time
from array import array
from itertools import count

from bus.cache import Answered, Chain, Dispatched, MarksReport, Restarted
from gateway.endpoints import probes
from gateway.routing.index import Index, PrefixMatch
from gateway.routing.index import index as index_module
from radix_cache import Prefix
from radix_cache.events import apply
from tests.gateway.rig import prose
from tests.messages import assistant, user
from tests.mock_engine import PrefixCache
from tests.parts import eventually

URL = "http://engine"
SEGMENT_TOKENS = 256


def chain(*hashes, tenant="t"):
    sizes = array("q", [SEGMENT_TOKENS] * len(hashes))
    return Chain(tenant, array("q", hashes).tobytes(), sizes.tobytes())


def document(number):
    return chain(*range(100 * number, 100 * number + 4))


class History:
    """An index, and the facts that it is told."""

    def __init__(self, on_event=None):
        self.index, self.clock = Index(on_event), count(1.0)

    @property
    def holdings(self):
        return self.index.endpoints[URL]

    def match(self, sought):
        return self.index.match(URL, Prefix(sought.hashes, sought.tenant))

    def send(self, sent, **more):
        at = next(self.clock)
        names = {"request_id": str(at), "gateway": "g", "endpoint": URL}
        self.index.apply(Dispatched(**names, chain=sent, at=at, **more))
        return names

    def answer(self, names, prompt=1024, cached=None, **more):
        counts = {"prompt_tokens": prompt, "cached_tokens": cached}
        self.index.apply(Answered(**names, **counts, at=next(self.clock), **more))

    def serve(self, sent, cached, **more):
        self.answer(self.send(sent, **more), cached=cached)

    def report(self, sequence, boot_id="b", **more):
        at = next(self.clock)
        self.index.apply(
            MarksReport(endpoint=URL, boot_id=boot_id, sequence=sequence, at=at, **more)
        )


def test_an_eviction_takes_everything_older_with_it():
    history = History()
    for number, cached in [(1, 0), (1, 1024), (2, 0), (3, 0), (2, 0)]:
        history.serve(document(number), cached)
    assert [history.match(document(number)).segments for number in (1, 2, 3)] == [0, 4, 4]


def test_what_is_no_eviction_changes_nothing():
    history = History()
    for number, cached in [(1, 0), (2, 0), (2, 0), (2, 1024 - 127), (2, None)]:
        history.serve(document(number), cached)
    history.send(document(3))
    history.serve(document(3), 0)  # sent while the first of its kind was still in prefill
    assert history.match(document(1)).segments == 4


def test_an_unknown_capacity_is_learned_and_estimates_come_right():
    history, engine, draw = History(), PrefixCache(), random.Random(1)
    for _ in range(600):
        number = draw.randrange(1, 60)
        history.serve(document(number), engine.serve("", f"{number:04}" * 1024, 20_480))
    assert 0.85 < history.holdings.capacity / 20_480 < 1.15
    assert history.holdings.estimate_error < 0.05


def test_a_stated_capacity_bounds_the_tree_and_an_onlooker_can_mirror_it():
    rows = {}
    history = History(lambda url, event: apply(rows, event))
    for number in [1, 2, 1, 3, 4]:
        history.serve(document(number), None, capacity_tokens=3072)
    assert [history.match(document(number)).segments for number in (1, 2, 3, 4)] == [4, 0, 4, 4]
    assert rows == {row.node_id: row for row in history.holdings.tree.snapshot()}
    assert sorted(row.hits for row in rows.values()) == [0, 0, 1]


def test_prompts_that_never_recur_leave_a_bounded_index(monkeypatch):
    monkeypatch.setattr(index_module, "MAX_NODES", 100)
    monkeypatch.setattr(index_module, "MIN_NODES_EACH", 100)
    history = History()
    for number in range(1000):
        history.serve(document(number), 0)
    assert history.holdings.tree.node_count == 100
    history.holdings.tree.audit()


def test_a_fact_that_is_only_noted_is_found_all_the_same():
    history = History()
    history.serve(chain(1, 2), 0)
    history.index.enqueue(
        Dispatched(request_id="r", gateway="g", endpoint=URL, chain=chain(1, 3), at=9)
    )
    assert history.match(chain(1, 3, 4)) == PrefixMatch(2, is_tip=True)


def test_a_restart_spares_what_was_sent_after_it():
    history = History()
    history.serve(document(1), 0)
    restart = Restarted(endpoint=URL, at=next(history.clock))
    history.serve(document(2), 0)
    history.index.apply(restart)
    assert [history.match(document(number)).segments for number in (1, 2)] == [0, 4]


def test_an_ace_engine_holds_what_it_reports_and_nothing_else():
    history = History()
    history.report(0, held=(chain(1, 2, 3),))
    history.report(1, dropped=(chain(1, 2),), held=(chain(7),))
    assert history.match(chain(1, 2, 3)) == PrefixMatch(1, is_tip=True)
    assert history.match(chain(7, tenant="other")) == PrefixMatch()

    request = history.send(chain(7, 8))
    assert history.match(chain(7, 8, 9)) == PrefixMatch(
        2, is_tip=True
    )  # promised, not yet reported
    history.answer(request)
    history.index.expire(100.0)
    assert history.match(chain(7, 8, 9)).segments == 1

    history.report(0, boot_id="again")
    assert history.holdings.tree.used == 0


def test_a_gap_in_the_reports_lasts_until_a_snapshot():
    history, synced = History(), []
    for sequence, whole in [(0, False), (2, False), (3, False), (4, True), (5, False)]:
        history.report(sequence, whole=whole, held=(chain(sequence),))
        synced.append(history.holdings.synced)
    assert synced == [True, False, False, True, True]
    assert history.holdings.tree.node_count == 2


async def test_an_engine_that_was_seen_down_is_forgotten(rig):
    engine = await rig.start(gateways=2)
    await rig.chat(user(prose("story", 4000)))

    def used():
        holdings = [each.state.index.endpoints.get(engine.url) for each in rig.gateways]
        return [each.tree.used if each else 0 for each in holdings]

    await eventually(lambda: all(used()))
    await engine.stop()
    await eventually(lambda: not rig.status_of(engine).healthy)
    await engine.start()
    await eventually(lambda: not any(used()))


async def test_a_restart_nobody_saw_shows_in_the_next_reply(rig):
    engine = await rig.start()
    stories = [user(prose(number, 4000)) for number in range(3)]
    for story in [stories[0], *stories]:
        await rig.chat(story)
    engine.cache = PrefixCache()
    await rig.chat(stories[2], assistant("Yes."), user("And?"))
    rig.state.index.flush()
    assert rig.state.index.endpoints[engine.url].tree.used < 1100
    assert rig.status_of(engine).estimate_error > 0.1


async def test_vllms_metrics_give_its_capacity_and_its_restarts(rig, monkeypatch):
    def metrics(started):
        config = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="500"} 1.0'
        return {"/metrics": (200, f"{config}\nprocess_start_time_seconds {started}\n")}

    monkeypatch.setattr(probes, "UP_INTERVAL", 0.02)
    monkeypatch.setattr(probes, "METRICS_INTERVAL", 0.02)
    monkeypatch.setattr(probes, "IDLE_METRICS_INTERVAL", 0.0)
    engine = await rig.start(pages=metrics(1))
    await eventually(lambda: next(iter(rig.state.endpoints)).capacity_tokens)
    await rig.chat()
    rig.state.index.flush()
    holdings = rig.state.index.endpoints[engine.url]
    assert holdings.capacity == 8000
    engine.pages = metrics(time.time())
    await eventually(lambda: holdings.tree.used == 0)
