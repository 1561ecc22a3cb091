"""A plan replays a trace beside the other tasks, and says what is wrong with a bad one."""

import gzip
import html
import json
import re
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
from click.testing import CliRunner
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection
from django.utils import timezone

from ace_fleet.commands.simulate import simulate
from fleet.live.traffic import traffic
from fleet.models import Plan
from fleet.planner import runner
from fleet.planner.sizes import enough
from fleet.serializers.plans import Counts
from fleet.tasks import run_plans
from tests.fleet.control import OUTSIDE
from tests.fleet.traces import TRACE, sent
from tests.gateway.simulator.traces import line, saved
from tests.parts import wait_for


def upload(console, trace=TRACE, path="/api/v1/plans", **fields):
    usual = {"trace": SimpleUploadedFile("t.jsonl", trace), "ttft_limit_seconds": "0"}
    return console.post(path, usual | fields)


def test_an_upload_gives_a_point_for_each_size_and_count(console, api):
    fleets = {"cache_sizes": "2.1k, 5,000", "engine_counts": "1 2", "policy": "lru"}
    made = upload(console, gzip.compress(TRACE), **fleets)
    assert (made.status_code, made.json()["ceiling"]) == (201, pytest.approx(2 / 3))
    run_plans()
    plan = api.get(f"plans/{made.json()['id']}")
    rates = {(p["engines"], p["capacity_tokens"]): p["hit_rate"] for p in plan["points"]}
    assert (plan["status"], plan["progress"], len(rates)) == ("done", 1, 4)
    assert (rates[1, 2100], rates[1, 5000]) == (0, plan["ceiling"])
    assert not Plan.objects.get().trace


@pytest.mark.parametrize(
    ("typed", "counts"),
    [("1,2,4", [1, 2, 4]), ("1.5 M; 500k,1,000", [1000, 500_000, 1_500_000]), ([8, "8"], [8])],
)
def test_counts_are_read_as_people_type_them(typed, counts):
    assert Counts(most=10**9, max_length=3).run_validation(typed) == counts


def test_a_mistake_names_its_line_or_field_and_keeps_what_was_typed(console):
    page = upload(console, TRACE + b"{oops\n", "/planner/", cache_sizes="3M").text
    assert "Line 13" in page
    assert 'value="3M"' in page
    assert "“lots”" in html.unescape(upload(console, path="/planner/", engine_counts="lots").text)
    assert "32 MB" in upload(console, bytes(32 * 2**20 + 1)).json()["trace"][0]
    with mock.patch.object(traffic, "_sent", deque()):
        assert "No request has passed" in console.post("/planner/").text
    assert not Plan.objects.exists()


def test_the_file_survives_a_mistake_in_another_field(console):
    def ticket(page):
        return html.unescape(re.search(r'name="kept_trace" value="(.*?)"', page.text)[1])

    kept = ticket(upload(console, path="/planner/", cache_sizes="lots"))
    kept = ticket(console.post("/planner/", {"kept_trace": kept, "cache_sizes": "still lots"}))
    console.post("/planner/", {"kept_trace": kept, "cache_sizes": "4k"})
    plan = Plan.objects.get()
    assert (plan.name, plan.requests, plan.cache_sizes) == ("t.jsonl", 12, [4000])
    expired = console.post("/planner/", {"kept_trace": f"{'0' * 32} old.jsonl"})
    assert "“old.jsonl” is no longer kept" in expired.text


def test_enough_holds_the_longest_request_though_a_smaller_cache_hits_as_often(console, api):
    repeated = [line([1], 100, at=at) for at in range(30)]
    trace = saved([*repeated, line([2, 3], 700, at=30, reply=90)])
    small, fitting = (
        upload(console, trace, engine_counts="1", **sizes).json()["id"]
        for sizes in ({"cache_sizes": "600"}, {})
    )
    run_plans()
    plan = api.get(f"plans/{small}")
    assert (plan["points"][0]["hit_rate"], plan["enough"]) == (plan["ceiling"], None)
    assert "no size tried holds the longest request" in console.get(f"/planner/{small}/").text
    assert 790 < api.get(f"plans/{fitting}")["enough"]["capacity_tokens"] < 900


@pytest.mark.parametrize(("alone", "engines"), [(5000, 1), (10_000, 4)])
def test_enough_has_the_least_cache_unless_fewer_engines_need_little_more(alone, engines):
    fleets = {1: alone, 4: 1000}
    points = [{"engines": n, "capacity_tokens": size, "hit_rate": 1} for n, size in fleets.items()]
    assert enough(Plan(points=points, ceiling=1))["engines"] == engines


@pytest.fixture
def two_destinations(api, monkeypatch):
    """`gpus` holds one of the two documents that it is asked about in turn."""
    api.create("destinations", name="gpus", endpoints=[OUTSIDE], kv_capacity_tokens=1100)
    api.create("destinations", name="quiet", endpoints=["http://127.0.0.1:9002"])
    asked = [
        sent(at, (at % 2, 250), (10 + at, 5), prompt=1000, lost_prefix=at > 1) for at in range(8)
    ]
    other = sent(9, (7, 10), prompt=50, destination="quiet", endpoint="http://127.0.0.1:9002")
    monkeypatch.setattr(traffic, "_sent", deque([*asked, other]))
    monkeypatch.setattr(traffic, "changed_at", {})


def test_a_plan_is_for_one_destination_beside_what_it_has_today(api, console, two_destinations):
    made = api.create("plans", ttft_limit_seconds=None)
    run_plans()
    plan = api.get(f"plans/{made['id']}")
    assert (plan["destination"], plan["prompt_tokens"], plan["policy"]) == ("gpus", 8000, "lru")
    today = plan["today"]
    assert (today["engines"], today["capacity_tokens"], today["measured_hit_rate"]) == (1, 1100, 0)
    rates = {each["change"]: each["hit_rate"] for each in plan["scenarios"]}
    assert rates["none"] == today["hit_rate"] < 0.1
    assert rates["host_tier"] == rates["double_cache"] == plan["ceiling"] > 0.7
    assert 1900 < plan["enough"]["capacity_tokens"] < 2600

    path = f"/api/v1/exports/trace.jsonl?destination=gpus&block_tokens={plan['block_tokens']}"
    flags = f"--block-tokens={plan['block_tokens']}", "--capacity-tokens=1100", "--policy=lru"
    printed = CliRunner().invoke(simulate, ["-", "--json", *flags], console.get(path).content)
    assert json.loads(printed.output)["hit_rate"] == today["hit_rate"]
    assert api.create("plans", destination="quiet")["requests"] == 1
    assert "“gpu”" in api.call("POST", "plans", {"destination": "gpu"})[1]["destination"][0]


def test_todays_hit_rate_is_that_of_todays_engines(api, two_destinations):
    traffic.set_endpoints({OUTSIDE: "gpus"}, now=0)
    traffic.set_endpoints({OUTSIDE: "gpus", "http://127.0.0.1:9003": "gpus"}, now=6)
    plan = api.create("plans")
    assert (plan["requests"], plan["today"]["requests"]) == (8, 3)


def test_more_cache_or_another_engine_carries_more_agents(console, api):
    sessions = [
        line(list(range(1000 * session, 1000 * session + 150 + turn)), at=20_000 * turn, reply=40)
        for turn in range(12)
        for session in range(8)
    ]
    fleet = {"cache_sizes": "300k", "engine_counts": "1", "policy": "lru"}
    made = upload(console, saved(sessions), ttft_limit_seconds="20", **fleet).json()
    run_plans()
    found = {each["change"]: each for each in api.get(f"plans/{made['id']}")["scenarios"]}
    today = found.pop("none")
    assert 1 < today["agents"] < min(each["agents"] for each in found.values())
    flags = "--capacity-tokens=300k", "--policy=lru", f"--agents={2 * today['agents']}"
    overloaded = CliRunner().invoke(simulate, ["-", "--json", *flags], saved(sessions))
    assert today["ttft_p99_ms"] <= 20_000 < json.loads(overloaded.output)["ttft_p99_ms"]


@pytest.fixture
def long_plan(console, monkeypatch):
    """The task that runs it, once it shows progress."""

    def task():
        run_plans()
        connection.close()

    monkeypatch.setattr(runner, "stopping", threading.Event())
    upload(console, TRACE * 1000, engine_counts="64 128 256")
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(task)
        try:
            wait_for(lambda: Plan.objects.get().progress > 0)
            yield running
        finally:
            runner.stopping.set()


def test_a_running_plan_holds_one_thread_and_stops_when_deleted(console, api, long_plan):
    first, second = Plan.objects.get(), upload(console, cache_sizes="5k").json()
    run_plans()
    assert api.get(f"plans/{second['id']}")["status"] == "queued"
    assert api.call("DELETE", f"plans/{first.pk}").status == 204
    long_plan.result(timeout=60)
    assert Plan.objects.get().status == "done"


def test_a_shutdown_requeues_the_plan(long_plan):
    runner.stopping.set()
    long_plan.result(timeout=60)
    assert Plan.objects.get().status == "queued"


def test_a_plan_whose_control_plane_died_is_taken_up_again(console):
    upload(console, cache_sizes="5k")
    Plan.objects.update(status="running", heard_at=timezone.now() - timedelta(minutes=5))
    run_plans()
    assert Plan.objects.get().status == "done"
