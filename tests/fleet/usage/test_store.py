"""Usage records go from Redis into the request log, each exactly once."""

import math
import time
from unittest import mock

from django.db import OperationalError

from bus.topics import USAGE
from bus.usage import UsageRecord
from fleet.models import RequestRecord
from fleet.tasks import SCHEDULE, store_usage
from tests.fleet.control import bus


def send(request_id, **fields):
    usual = {"at": 1e9, "dev_key": 1, "tenant": "t", "api": "chat", "model": "m", "status": 200}
    record = UsageRecord(request_id=request_id, **usual | fields)
    bus(lambda link: link.publish(USAGE, [record]))


def waiting():
    return len(bus(lambda link: link.oldest(USAGE, 1000)))


def test_the_schedule_names_tasks_that_exist():
    assert store_usage.name in SCHEDULE
    assert SCHEDULE.keys() <= set(store_usage.app.tasks)


def test_a_record_counts_for_every_refusal_that_it_stands_for(api):
    send("many", at=time.time(), status=429, count=4980)
    store_usage()
    totals = api.call("GET", "usage").body["totals"]
    assert (totals["requests"], totals["failed"]) == (4980, 4980)
    assert [each["count"] for each in api.list("requests")] == [4980]


def test_a_record_delivered_twice_is_stored_once_and_acknowledged(api):
    for _ in range(2):
        send("req-1", prompt_tokens=2030, cached_tokens=2000, ttft_ms=41.5)
        send("req-2", at=2e9)
        store_usage()
    assert [record["id"] for record in api.list("requests")] == ["req-2", "req-1"]
    found = api.get("requests/req-1")
    assert (found["prompt_tokens"], found["cached_tokens"], found["ttft_ms"]) == (2030, 2000, 41.5)
    assert waiting() == 0


def test_what_sql_would_refuse_is_cleaned(api):
    send("odd", model="a\0b", user_agent="x" * 9999, prompt_tokens=2**64 - 1, ttft_ms=math.inf)
    send("timeless", at=math.nan, duration_ms=math.nan)
    store_usage()
    odd, timeless = api.list("requests")
    assert (odd["model"], len(odd["user_agent"]), odd["ttft_ms"]) == ("ab", 300, None)
    assert timeless["id"] == "timeless"


def test_one_run_clears_a_backlog(database):
    for number in range(230):
        send(f"req-{number}")
    store_usage()
    assert (RequestRecord.objects.count(), waiting()) == (230, 0)


def test_nothing_is_acknowledged_while_the_database_is_down(database):
    send("req-1")
    with mock.patch.object(RequestRecord.objects, "bulk_create", side_effect=OperationalError):
        store_usage()
    assert waiting() == 1
    store_usage()
    assert RequestRecord.objects.get().request_id == "req-1"
