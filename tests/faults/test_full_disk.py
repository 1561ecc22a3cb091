"""Usage outlasts a stop of `up` on a full disk, or the stop says that it is lost."""

import resource
import signal
import sys

import openai
import psutil
import pytest

from benchmarks.rig.running_fleet import RunningFleet
from tests.mock_engine import MockEngine
from tests.parts import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs prlimit")


def serve_and_stop(fleet, engine, reserve_works):
    pool = fleet.admin("destinations", {"name": "pool", "endpoints": [engine.url]})
    fleet.admin("model_aliases", {"name": "default"})
    fleet.admin("routing_rules", {"model_alias": "default", "destination": pool["name"]})
    client = openai.OpenAI(base_url=f"{fleet.url}/v1", api_key=fleet.key)
    wait_for(lambda: client.models.list().data)
    up = psutil.Process(fleet.process.pid)
    for child in up.children(recursive=True):
        child.rlimit(resource.RLIMIT_FSIZE, (0, 0))
    if not reserve_works:
        up.rlimit(resource.RLIMIT_FSIZE, (1500, 1500))  # room for the log, and not for the records
    for _ in range(200):
        client.chat.completions.create(
            model="default", messages=[{"role": "user", "content": "Hi"}]
        )
    up.send_signal(signal.SIGINT)
    assert fleet.process.wait(60) == 1


def test_the_next_start_stores_what_the_database_could_not_take(tmp_path):
    with MockEngine().in_thread() as engine, RunningFleet(tmp_path, "--no-engine") as first:
        serve_and_stop(first, engine, reserve_works=True)
        assert "did not take 200 usage records" in first.output
    with RunningFleet(tmp_path, "--no-engine") as second:
        second.token = first.token
        wait_for(lambda: second.admin("usage")["totals"]["requests"] == 200)
        assert second.stop() == 0


@pytest.mark.slow
def test_records_that_the_reserve_cannot_take_are_counted(tmp_path):
    with MockEngine().in_thread() as engine, RunningFleet(tmp_path, "--no-engine") as fleet:
        serve_and_stop(fleet, engine, reserve_works=False)
        assert "200 usage records. Is its disk full? They are lost" in fleet.output
