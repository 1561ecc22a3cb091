"""The queue's settings and figures, over REST, in the catalog, in the pages and in CSV."""

import pytest

from fleet.usage.store import store
from tests.fleet.control import BACKEND, OUTSIDE, catalog, gateway_sees
from tests.fleet.records import served
from tests.fleet.usage.test_exports import download


def published():
    now = catalog()
    [key], [destination], [rule] = now.keys, now.destinations, now.rules
    limits = destination.max_in_flight, destination.max_queue_seconds
    return key.priority, *limits, rule.overflow_after_seconds


def test_settings_reach_the_gateways(api):
    key, rule = api.create("dev_keys", name="bot"), api.create("routing_rules", **BACKEND)
    [destination] = api.list("destinations")
    assert published() == ("normal", None, 240, None)
    api.patch(f"dev_keys/{key['id']}", priority="Batch")
    api.patch(f"destinations/{destination['id']}", max_in_flight=8, max_queue_seconds=0.5)
    api.patch(f"routing_rules/{rule['id']}", overflow_after_seconds=0)
    assert published() == ("batch", 8, 0.5, 0)


def test_a_deployments_destination_takes_the_limits_too(api):
    api.create("deployments", name="hosted", model="org/model")
    [destination] = api.list("destinations")
    api.patch(f"destinations/{destination['id']}", max_in_flight=2, max_queue_seconds=30)
    [hosted] = catalog().destinations
    assert (hosted.max_in_flight, hosted.max_queue_seconds) == (2, 30)


@pytest.mark.parametrize("seconds", [-1, "nan", "soon", True, None, 10**6])
def test_an_impossible_wait_is_refused(api, seconds):
    body = {"name": "gpus", "endpoints": [OUTSIDE], "max_queue_seconds": seconds}
    status, reply = api.call("POST", "destinations", body)
    assert (status, list(reply)) == (400, ["max_queue_seconds"])


def test_an_endpoints_queue_is_summed_over_the_gateways(api):
    api.create("routing_rules", **BACKEND)
    gateway_sees("a", queued=2)
    gateway_sees("b", queued=3)
    assert [each["queued"] for each in api.list("endpoints")] == [5]


def test_a_request_gives_its_wait_and_why_it_was_not_served(api, server, console):
    refused = {"status": 429, "error_code": "rate_limit_exceeded", "queue_ms": 1500}
    store([served(request_id="served"), served(request_id="refused", **refused)])
    [found] = api.list("requests?error_code=rate_limit_exceeded")
    assert {name: found[name] for name in refused} == refused
    assert api.get("requests/served")["error_code"] is None
    rows = {row["request_id"]: row for row in download(server, "requests.csv")}
    assert rows["refused"]["error_code"] == "rate_limit_exceeded"
    assert float(rows["refused"]["queue_ms"]) == 1500
    page = console.get("/requests/refused/").text
    assert "Rate limited" in page
    assert "1,500 ms" in page
