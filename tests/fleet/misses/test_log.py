"""Verdicts reach the request log in either order; the log filters, pages and ranks causes."""

import time
from datetime import UTC, datetime

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from bus.topics import VERDICTS
from fleet.misses import verdicts
from fleet.models import RequestRecord
from fleet.usage import request_log
from fleet.usage.store import store_waiting_usage
from tests.fleet.control import bus
from tests.fleet.misses.samples import CLOCK, log_request, send_record, send_verdict


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(verdicts, "RECORD_WAITS_SECONDS", 300)


@pytest.mark.parametrize("order", [(send_record, send_verdict), (send_verdict, send_record)])
def test_a_record_is_first_seen_with_its_verdict(api, order):
    order[0]("one")
    store_waiting_usage()
    assert api.call("GET", "requests/one").status == 404
    order[1]("one")
    store_waiting_usage()
    found = api.get("requests/one")
    assert (found["miss_reason"], found["lost_tokens"]) == ("evicted", 900)
    assert found["diagnosis"]["considered"][0]["standing"] == "chosen"
    assert bus(lambda link: link.oldest(VERDICTS, 10)) == []


def test_a_late_verdict_replaces_unknown_and_counts_once(api):
    send_record("one", at=time.time() - 600)
    send_record("refused", status=400, ttft_ms=None)
    store_waiting_usage()
    assert [each["miss_reason"] for each in api.list("requests")] == [None, "unknown"]
    for _ in range(2):
        send_verdict("one")
        store_waiting_usage()
    assert api.get("requests/one")["miss_reason"] == "evicted"
    assert [each["requests"] for each in api.list("miss_causes")] == [1]


def test_causes_are_ranked_by_tokens_lost_with_their_clients(api):
    log_request("a", {"user_agent": "curl"})
    log_request("b", {"user_agent": "curl"}, reason=None, cause="", lost_tokens=0)
    log_request("c", {"dev_key": 2})
    for name in "de":
        log_request(name, {"user_agent": "agent/1.0"}, **CLOCK)
    clock, evicted = api.list("miss_causes?dev_key=1")
    assert (clock["cause"], clock["requests"], clock["lost_tokens"]) == ("time_or_id", 2, 1800)
    assert clock["clients"] == [{"user_agent": "agent/1.0", "requests": 2, "lost_tokens": 1800}]
    assert (evicted["miss_reason"], evicted["requests"]) == ("evicted", 1)
    assert api.call("GET", "miss_causes?dev_key=x").status == 400


def walk(api, query):
    page, found = api.get(f"requests?limit=3&{query}"), []
    while True:
        found += [int(each["id"]) for each in page["results"]]
        if not page["next"]:
            return found
        page = api.get(page["next"].partition("/api/v1/")[2])


def test_every_filter_pages_through_each_match_once(api, monkeypatch):
    monkeypatch.setattr(request_log, "MAX_SCANNED", 7)
    RequestRecord.objects.bulk_create(
        RequestRecord(
            request_id=str(number),
            at=datetime.fromtimestamp(number // 4, UTC),  # four at a time share a moment
            dev_key=number % 2,
            tenant=f"t{number % 10}",
            status=200,
            stream=False,
            miss_reason=None if number % 3 else "evicted",
        )
        for number in range(40)
    )
    assert walk(api, "tenant=") == list(range(39, -1, -1))
    assert walk(api, "dev_key=0&miss_reason=evicted") == list(range(36, -1, -6))
    assert walk(api, "status=200&tenant=t3&miss_reason=none") == [23, 13]
    assert walk(api, "status=200&dev_key=1") == list(range(39, 0, -2))
    assert walk(api, "before=1970-01-01T00:00:01Z") == [3, 2, 1, 0]
    assert "miss_reason" in api.call("GET", "requests?miss_reason=bored").body
    assert api.call("GET", f"requests?cursor={'9' * 40}-1").status == 404


def test_the_log_takes_a_fixed_number_of_queries(console):
    counts = []
    for batch in range(2):
        for number in range(1 + 4 * batch):
            log_request(f"{batch}-{number}", {"dev_key": number})
        with CaptureQueriesContext(connection) as queries:
            assert console.get("/requests/").status_code == 200
        counts.append(len(queries))
    assert counts[0] == counts[1]
