"""The overview's figures are those of the requests, however they are sliced."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from django.db import OperationalError, connection

from bus.cache import TreeReport
from fleet.live.tree_mirrors import TreeMirrors
from fleet.models import RequestRecord, Rollup
from fleet.usage.prefill_cost import PrefillCostModel, Reply
from fleet.usage.retention import prune
from fleet.usage.sharing import sample, shared_tokens
from fleet.usage.store import store
from fleet.usage.windows import DAY, DIMENSIONS, WINDOWS
from tests.fleet.control import node
from tests.fleet.records import served, store_a_miss_and_a_hit


def totals(api, query=""):
    return api.get(f"usage?{query}")["totals"]


def test_every_window_and_breakdown_agrees_with_the_records(api):
    dice = random.Random(1)
    ages = {"live": 250, "1h": 3400, "24h": 23 * 3600, "7d": 6 * DAY, "30d": 28 * DAY}
    groups = {
        window: [
            served(
                ago=age * dice.uniform(0.7, 1),
                cached_tokens=dice.randrange(1001),
                ttft_ms=dice.lognormvariate(5, 1.5),
                **{name: dice.randrange(1, 4) for name in DIMENSIONS},
            )
            for _ in range(150)
        ]
        for window, age in ages.items()
    }
    everything = [record for group in groups.values() for record in group]
    dice.shuffle(everything)
    for batch in range(3):
        store(everything[batch::3])
    inside = []
    for window, group in groups.items():
        inside += group
        found = api.get(f"usage?window={window}")
        cached = sum(record.cached_tokens for record in inside)
        assert found["totals"]["hit_rate"] == pytest.approx(cached / 1000 / len(inside))
        assert sum(point["figures"]["requests"] for point in found["series"]) == len(inside)
        for kind, is_hit in (("hit", True), ("miss", False)):
            times = [each.ttft_ms for each in inside if (each.cached_tokens >= 500) == is_hit]
            for percent in (50, 99):
                exact = np.percentile(times, percent, method="inverted_cdf")
                shown = found["totals"]["ttft_ms"][f"{kind}_p{percent}"]
                assert shown == pytest.approx(exact, rel=0.04)
    for name in DIMENSIONS:
        rows = api.list(f"usage/breakdown?window=30d&by={name}")
        assert sum(row["figures"]["cached_tokens"] for row in rows) == cached
        own = [each for each in inside if str(getattr(each, name)) == rows[0]["member"]]
        assert rows[0]["figures"]["requests"] == len(own)
        assert rows[0]["figures"] == totals(api, f"window=30d&{name}={rows[0]['member']}")


def test_unreported_reuse_is_unknown_and_never_zero(api, console):
    api.patch("usage/settings", price_per_million_tokens=1)
    store([served(cached_tokens=None, endpoint="http://silent")])
    found = totals(api)
    assert (found["unreported"], found["misses"]) == (1, 0)
    assert {found["hit_rate"], found["cached_tokens"], *found["estimates"].values()} == {None}
    assert "did not report its reuse" in console.get("/").text
    store_a_miss_and_a_hit()
    assert totals(api)["hit_rate"] == 0.45


def test_savings_follow_the_endpoints_prefill_cost_and_the_price(api):
    store_a_miss_and_a_hit()
    assert totals(api)["estimates"]["cost_saved"] is None
    api.patch("usage/settings", price_per_million_tokens=2)
    saved = totals(api)["estimates"]
    assert saved["prefill_seconds_saved"] == pytest.approx(0.18)
    assert saved["cost_saved"] == pytest.approx(0.0018)


def test_prefill_cost_leaves_out_overhead_and_decode_time():
    dice, model = random.Random(2), PrefillCostModel()
    sizes = [(dice.randrange(4000), dice.randrange(300)) for _ in range(500)]
    model.fit([Reply(x, w, 80 + 0.3 * x + 25 * w + dice.expovariate(0.02)) for x, w in sizes])
    assert model.ms_per_token == pytest.approx(0.3, rel=0.05)


def test_whole_replies_stand_in_only_while_nothing_is_streamed(api):
    store([served(stream=False, ttft_ms=9000)])
    times = totals(api)["ttft_ms"]
    assert (times["whole_replies"], times["miss_p99"]) == (True, pytest.approx(9000, rel=0.04))
    store([served()])
    times = totals(api)["ttft_ms"]
    assert (times["whole_replies"], times["miss_p99"]) == (False, pytest.approx(200, rel=0.04))


def test_tasks_that_race_count_each_request_once(api):
    def deliver(first):
        store([served(request_id=f"r{number // 2}") for number in range(first, first + 100)])
        connection.close()

    with ThreadPoolExecutor(4) as tasks:
        list(tasks.map(deliver, [0, 0, 50, 100]))
    assert RequestRecord.objects.count() == totals(api)["requests"] == 100


def test_a_record_is_not_stored_without_its_rollups(database):
    broken = mock.patch("fleet.usage.rollups.add_to_rollups", side_effect=OperationalError)
    with broken, pytest.raises(OperationalError):
        store([served()])
    assert not RequestRecord.objects.exists()


def test_sharing_counts_each_further_sequence_through_a_node():
    system, document = node(1, tokens=1000), node(2, 1, tokens=300)
    leaves = [node(3, 2), node(4, 2), node(5, 1, ref_count=2), node(6, 1, tier="host")]
    assert shared_tokens([*leaves, document, system]) == {"default": 3 * 1000 + 300 + 100}
    chain = [node(number, number - 1 or None) for number in range(1, 5000)]
    assert shared_tokens(chain) == {"default": 0}


def test_kv_saved_is_the_mean_of_the_samples_and_keys_get_their_share(api):
    tree_mirrors = TreeMirrors()
    for leaves in (2, 4):
        nodes = (node(1, tokens=1000), *(node(2 + leaf, 1) for leaf in range(leaves)))
        known = {"boot_id": "b", "sequence": 0, "at": 0, "capacity_tokens": 9000}
        tree_mirrors.apply(TreeReport(endpoint="http://a", nodes=nodes, **known), exact=True)
        sample(tree_mirrors, time.time())
    store([served(cached_tokens=750), served(cached_tokens=250, dev_key=2)])
    api.patch("usage/settings", kv_bytes_per_token=10)
    for query, tokens in {"": 2000, "endpoint=http://a": 2000, "dev_key=2": 500}.items():
        saved = totals(api, query)["estimates"]
        assert (saved["kv_tokens_saved"], saved["kv_bytes_saved"]) == (tokens, 10 * tokens)


def test_pruning_drops_old_requests_and_keeps_their_sums(api):
    api.patch("usage/settings", retention_days=2)
    store([served(ago=3 * DAY), served(request_id="new")])
    prune(time.time())
    assert RequestRecord.objects.get().request_id == "new"
    assert [totals(api, f"window={window}")["requests"] for window in WINDOWS] == [1, 1, 1, 2, 2]
    prune(time.time() + 10 * DAY)
    assert set(Rollup.objects.values_list("step", flat=True)) == {DAY}


def test_a_bad_query_or_setting_names_its_field(api):
    for query, field in {
        "usage?window=2h": "window",
        "usage?tenant=a&dev_key=1": "dev_key",
        "usage?alias=a": "alias",
        "usage/breakdown?by=colour": "by",
        "exports/requests.csv?dev_key=x": "dev_key",
    }.items():
        status, body = api.call("GET", query)
        assert (status, list(body)) == (400, [field])
    for price in (-1, "NaN", "inf", "cheap"):
        status, body = api.call("PATCH", "usage/settings", {"price_per_million_tokens": price})
        assert (status, list(body)) == (400, ["price_per_million_tokens"])
