"""One engine takes a prefix from another, or else computes it."""

import msgspec
import pytest

from radix_cache import Prefix
from tests.workers.engine.bench import EVERYTHING, words
from tests.workers.engine.cache.parts import ROOMY, every_kind, flood, reuse, served
from workers.engine.cache.peers import service
from workers.engine.cache.peers.messages import Read
from workers.engine.errors import RequestError

PROMPT = words(1, 70)


@pytest.fixture
async def source(new_bench):
    bench = new_bench(pages=16)
    await bench.run(PROMPT)
    return bench


async def pulled(bench, url, **fields):
    return (await bench.run([*PROMPT, 900], 3, reuse(pull_from=url, **fields))).cached


@every_kind
@pytest.mark.parametrize("tier", ["device", "host", "disk"])
async def test_what_is_missing_is_pulled_from_any_tier(kind, tier, new_bench, tmp_path):
    lower = {} if tier == "device" else {tier: ROOMY, "folder": tmp_path}
    source, bench = new_bench(pages=16, config=lower, **kind), new_bench(pages=16, **kind)
    await source.run(PROMPT)
    await flood(source, 16 if lower else 0)
    await bench.run(PROMPT[:21])
    async with served(source) as url:
        assert await pulled(bench, url) == 70
    assert bench.model.computed == 21 + 3
    source.cache.audit()


async def test_a_burst_pulls_once(source, new_bench):
    bench, answers = new_bench(pages=32), []
    async with served(source, lambda answer: answers.append(answer) or answer) as url:
        burst = [bench.submit([*PROMPT, 900 + n], 1, reuse(pull_from=url)) for n in range(4)]
        await bench.finish()
    assert [job.cached for job in burst] == [70] * 4
    assert sum(map(len, answers)) < 2 * 70 * 16


async def test_nothing_moves_between_other_weights_or_tenants(source, new_bench):
    async with served(source) as url:
        assert await pulled(new_bench(pages=16, config={"identity": "other"}), url) == 0
        assert await pulled(new_bench(pages=16), url, namespace="b:b") == 0
        assert await pulled(new_bench(pages=16), url, limit=30) == 30


FAULTS = {
    "rows cut short": lambda answer: answer[:100],
    "too many rows": lambda answer: answer * (1 + (len(answer) > 100)),
    "nonsense": lambda answer: b"\xc1",
    "a length below zero": lambda answer: msgspec.msgpack.encode(-3),
    "a length that it lacks": lambda answer: msgspec.msgpack.encode(10**9),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
async def test_a_failed_pull_falls_back_to_prefill(fault, source, new_bench):
    bench = new_bench(pages=16)
    async with served(source, fault) as url:
        assert await pulled(bench, url) == 0
    assert bench.cache.tree.locked == 0


async def test_a_source_that_is_gone_or_no_url_falls_back_to_prefill(source, new_bench):
    async with served(source) as url:
        pass
    assert await pulled(new_bench(pages=16), url) == 0
    assert await pulled(new_bench(pages=16), "not a url") == 0


@pytest.mark.parametrize(("fields", "computed"), [({}, 73), ({"max_cached": 0}, 3)])
async def test_a_slow_pull_is_skipped_unless_prefill_was_split(fields, computed, source, new_bench):
    bench = new_bench(pages=16)
    bench.cache.record_step(100_000, 1.0)
    bench.cache.fetcher.pull_rate.record(1 << 30, 1e6)
    async with served(source) as url:
        await pulled(bench, url, **fields)
    assert bench.model.computed == computed


@pytest.mark.parametrize(
    ("read", "complaint"),
    [(("state", 0, 1), "no 'state' component"), (("full", 60, 71), "from 0 to 70")],
)
async def test_a_read_outside_the_prefix_is_refused(read, complaint, source):
    body = msgspec.msgpack.encode(Read("", EVERYTHING.namespace, Prefix(PROMPT).packed, *read))
    with pytest.raises(RequestError, match=complaint):
        await source.cache.export(body)
    with pytest.raises(RequestError, match="no message about a prefix"):
        await source.cache.export(body[:-1])


@every_kind
async def test_a_stopping_engine_hands_over_its_prefixes_and_marks(kind, new_bench, monkeypatch):
    monkeypatch.setattr(service, "QUIET_SECONDS", 0)
    leaving, sibling = new_bench(pages=32, **kind), new_bench(pages=32, **kind)
    for first in (1, 2):
        marked = reuse(header=60, marks=((first, 30), (10 + first, 70)))
        await leaving.run(words(first, 70), 5, marked)
    async with served(leaving) as url, served(sibling) as sibling_url:
        await leaving.cache.peers.hand_over_prefixes(url, [sibling_url], 60)
    assert set(sibling.cache.marks.everything()) == set(leaving.cache.marks.everything())
    for first in (1, 2):
        assert (await sibling.run([*words(first, 60), 900])).cached == 60


async def test_a_handover_pushes_out_nothing_more_recent(source, new_bench, monkeypatch):
    monkeypatch.setattr(service, "QUIET_SECONDS", 0)
    sibling = new_bench(pages=8)
    for node in source.cache.tree.nodes():
        node.last_accessed -= 300
    await sibling.run(words(2, 120))
    async with served(source) as url, served(sibling) as sibling_url:
        await source.cache.peers.hand_over_prefixes(url, [sibling_url], 60)
    assert (await sibling.run([*words(2, 120), 900])).cached == 120
