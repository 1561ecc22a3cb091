"""Control, two gateways and two workers, on PostgreSQL and Redis with passwords and TLS.

`python -m benchmarks.faults` runs every fault, with outages that outlast every time-out.
"""

import sys

import pytest

from benchmarks.faults.experiment import run_experiment
from benchmarks.faults.scenarios import FAULTS
from benchmarks.rig.fleet import Fleet
from benchmarks.rig.traffic import Traffic

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit and all of 127/8")

OUTAGE_SECONDS = 2


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        yield fleet


def test_each_worker_serves_at_its_own_address(fleet):
    hosts = {worker: url.rpartition(":")[0] for worker, url in fleet.engines().values()}
    assert hosts == {"worker-1": "http://127.0.0.2", "worker-2": "http://127.0.0.3"}
    with Traffic(fleet, per_second=1) as traffic:
        streams = [traffic.open_stream() for _ in range(4)]
    assert len({call.gateway for call in streams}) == 2
    assert len({call.endpoint for call in streams}) == 2
    assert [call.error for call in traffic.calls() if call.error] == []


@pytest.mark.parametrize(
    "name",
    [
        "Redis killed, back empty",
        "PostgreSQL killed",
        "Disk full",
        "Control killed",
        "Gateway killed",
        "Worker killed",
    ],
)
def test_a_fault_costs_only_what_ran_on_the_killed_process(fleet, name):
    outcome = run_experiment(fleet, FAULTS[name], OUTAGE_SECONDS)
    assert outcome.requests > 0
    assert outcome.failures == outcome.violations == []
    # A gateway hands its records over within 50 ms, and takes the rest with it.
    assert outcome.records_lost <= (2 if name == "Gateway killed" else 0)
