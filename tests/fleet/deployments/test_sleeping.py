"""A deployment that sleeps, in REST, the catalog and the console."""

import pytest

from bus.presence import QueueStatus
from tests.fleet.control import BACKEND, catalog, gateway_sees, worker_runs


@pytest.fixture
def path(api):
    worker_runs("w")
    made = api.create("deployments", name="local", model="m", idle_seconds="1.2k")
    api.create("routing_rules", model_alias="llama", destination="local")
    return f"deployments/{made['id']}"


def test_idle_seconds_reach_workers_and_gateways_and_can_be_removed(api, path):
    assert (catalog().placements[0].idle_seconds, catalog().destinations[0].may_sleep) == (
        1200,
        True,
    )
    assert api.patch(path, idle_seconds=None)["idle_seconds"] is None
    assert not catalog().destinations[0].may_sleep


@pytest.mark.parametrize("seconds", [0, -1, 0.5, True, 10**9, "soon", [60]])
def test_other_idle_seconds_are_refused(api, path, seconds):
    reply = api.call("PATCH", path, {"idle_seconds": seconds})
    assert (reply.status, api.get(path)["idle_seconds"]) == (400, 1200)
    assert "idle_seconds" in str(reply.body)


def test_a_sleeping_model_is_not_shown_as_broken_and_keeps_its_route(api, console, path):
    api.create("routing_rules", **BACKEND, priority=1)
    key = api.create("dev_keys", name="k")["id"]
    gateway_sees(queues=(QueueStatus(destination="local", waiting={"normal": 37}),))
    for state, label in (("asleep", "Asleep"), ("loading", "Waking"), ("failed", "Partly serving")):
        worker_runs("w", state=state)
        assert api.get(path)["status"] == state
        page = console.get("/models/").text
        assert f">{label}<" in page
        assert (">37<" in page) == (state != "failed")
        steps = api.get(f"routing_rules/preview?dev_key={key}&model=llama")["steps"]
        assert [step["share"] for step in steps] == ([0, 1] if state == "failed" else [1, 0])
