"""A plan replays a trace beside the other tasks, and says what is wrong with a bad one."""

import gzip
import html
import json
import threading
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
from fleet.serializers.plans import Counts
from fleet.tasks import run_plans
from tests.fleet.traces import TRACE, sent
from tests.parts import wait_for


def upload(console, trace=TRACE, path="/api/v1/plans", **fields):
    return console.post(path, {"trace": SimpleUploadedFile("t.jsonl", trace), **fields})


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
    with mock.patch.object(traffic, "recent", return_value=[]):
        assert "No request has passed" in console.post("/planner/").text
    assert not Plan.objects.exists()


def test_recent_traffic_is_planned_and_exported_for_the_simulator(console, api):
    system, answer = (71, 512), (73, 256)
    recent = [sent(5, system, (72, 256)), sent(6, system, answer), sent(7, system, answer, (74, 9))]
    with mock.patch.object(traffic, "recent", return_value=recent):
        exported = console.get("/api/v1/exports/trace.jsonl").content
        plan = api.create("plans", engine_counts=[1])
    assert json.loads(exported.splitlines()[2]) == {
        "timestamp": 2000,
        "input_length": 1554,
        "output_length": 7,
        "hash_ids": [0, 1, 3, 4],
    }
    hit_rate = (1024 + 1536) / (1536 + 1536 + 1554)
    printed = CliRunner().invoke(simulate, ["-", "--json"], input=exported).output
    assert json.loads(printed)["hit_rate"] == pytest.approx(hit_rate)
    run_plans()
    assert api.get(f"plans/{plan['id']}")["points"][-1]["hit_rate"] == pytest.approx(hit_rate)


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
