"""Control's /metrics, and the ids on its log lines."""

import json
import logging
import time

from django.db import OperationalError
from prometheus_client.parser import text_string_to_metric_families

from bus import logs
from bus.topics import CATALOG, USAGE
from bus.usage import UsageRecord
from fleet.catalog.publish import publish
from fleet.metrics import scraper
from fleet.pages import pins
from tests.fleet.control import BACKEND, TOKEN, bus, gateway_sees, worker_runs


def scrape(server):
    reply = server.get("/metrics", {"Authorization": f"Bearer {TOKEN}"})
    assert reply.status == 200
    return {
        (sample.name.removeprefix("ace_control_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(reply.body)
        for sample in family.samples
    }


def test_the_gauges_describe_the_fleet(server, api):
    api.create("routing_rules", **BACKEND)
    api.create("deployments", name='a"b', model="m", replicas=2, worker="w")
    api.create("cache/pins", model_alias="llama", messages=[{"role": "system", "content": "x"}])
    worker_runs("w", 'a"b', state="ready")
    gateway_sees(healthy=False)
    ended = time.time() - 100
    record = UsageRecord(
        request_id="r", at=ended, dev_key=1, tenant="t", api="", model="", status=0
    )
    bus(lambda link: link.publish(USAGE, [record]))
    found = scrape(server)
    for series in (
        ("replicas", 'a"b', "ready"),
        ("replicas", 'a"b', "pending"),
        ("endpoints", "gpus", "down"),
        ("pins", "waiting"),
        *zip(["workers", "gateways", "gateways_stale", "usage_backlog_entries"]),
        *zip(["redis_up", "database_up", "catalog_in_force"]),
    ):
        assert found[series] == 1, series
    assert (found["endpoints", "gpus", "healthy"], found[("usage_set_aside_total",)]) == (0, 0)
    assert found[("usage_oldest_seconds",)] >= 100


def test_an_unsigned_catalog_is_ignored_and_counted(server):
    before = scrape(server)["bus_ignored_total", "unsigned"]
    bus(lambda link: link.redis.xadd(CATALOG.key, {"m": b"forged"}))
    after = scrape(server)
    assert after["bus_ignored_total", "unsigned"] > before
    assert after[("catalog_in_force",)] == 0


def test_callers_cannot_create_new_series(server, api):
    def series(number):
        api.call("SEARCH" if number else "PURGE", f"made-up-{number}")
        api.call("GET", f"dev_keys/{number}")
        server.get(f"/made-up-{number}", {})
        return scrape(server)

    first, second = series(0), series(1)
    assert first.keys() == second.keys()
    missing = ("http_requests_total", "GET", "api:devkey-detail", "404")
    assert second[missing] == first[missing] + 1


def test_it_answers_while_redis_and_the_database_are_away(fragile_redis, server, monkeypatch):
    scrape(server)
    fragile_redis.stop()
    monkeypatch.setattr(scraper, "token_digests", raising(OperationalError))
    found = scrape(server)
    assert (found[("redis_up",)], found[("database_up",)]) == (0, 0)
    assert server.get("/metrics", {"Authorization": "Bearer wrong"}).status == 401


def test_even_the_first_scrape_is_answered_without_the_database(server, monkeypatch):
    publish()
    monkeypatch.setattr(scraper, "token_digests", raising(OperationalError))
    assert scrape(server)[("database_up",)] == 0


def raising(error):
    def fail(*arguments):
        raise error

    return fail


def test_a_failure_is_logged_with_the_id_that_the_caller_gets(console, caplog, monkeypatch):
    caplog.handler.setFormatter(logs._JsonLines("control"))
    caplog.set_level(logging.ERROR)
    monkeypatch.setattr(pins, "page_of", raising(RuntimeError))
    console.raise_request_exception = False
    replies = [console.get("/pins/", headers={"X-Request-Id": each}) for each in ("mine", "a b")]
    logged = [json.loads(line)["request_id"] for line in caplog.text.splitlines()]
    assert logged == [reply["X-Request-Id"] for reply in replies]
    assert (logged[0], logged[1][:4]) == ("mine", "ctl_")
