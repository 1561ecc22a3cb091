"""One fault under load: what failed, how long recovery took, and what was lost."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from benchmarks.rig.fleet import REPLICAS, Fleet
from benchmarks.rig.process import until
from benchmarks.rig.traffic import Call, Traffic

REQUESTS_PER_SECOND = 5
_STEADY_SECONDS = 1.5  # of load before the fault, and after recovery
_RECORDS_SECONDS = 45


@dataclass
class Outcome:
    requests: int
    cut_off: int  # failed requests that were running on the process that was killed
    failures: list[str]  # the errors of all other failed requests
    seconds: float
    records_lost: int
    violations: list[str]


class Experiment:
    """One fault's run. The fault breaks something, then calls `recover`."""

    def __init__(self, fleet: Fleet, traffic: Traffic, outage_seconds: float) -> None:
        self.fleet = fleet
        self.traffic = traffic
        self.outage_seconds = outage_seconds
        self.seconds = 0.0
        self.violations: list[str] = []
        self._engines = fleet.engines()
        self._victim, self._killed_at = "", 0.0

    def killed(self, url: str) -> None:
        """Records that a gateway or engine was killed: the requests it was running may fail."""
        self._victim, self._killed_at = url, time.monotonic()

    def is_expected_failure(self, call: Call) -> bool:
        on_victim = self._victim in (call.gateway, call.endpoint)
        return on_victim and call.connected_at < self._killed_at

    def recover(self, lost_engines: Collection[str] = ()) -> None:
        """Times the wait for a new key to work, and for every engine to be healthy, everywhere."""
        fleet, began = self.fleet, time.monotonic()
        gone = {boot for boot, (_, url) in self._engines.items() if url in lost_engines}

        def new_key() -> str | None:
            with suppress(OSError):
                return str(fleet.new_key()["key"])
            return None

        key = until(new_key, "control to store a key")
        until(lambda: fleet.accepting(key) == len(fleet.gateways), "the gateways to take a new key")
        until(lambda: len(fleet.engines().keys() - gone) >= REPLICAS, "the engines")
        self.seconds = time.monotonic() - began
        if not self._engines.keys() - gone <= fleet.engines().keys():
            self.violations.append("An engine that nothing had touched was started anew.")


Fault = Callable[[Experiment], None]


def run_experiment(fleet: Fleet, fault: Fault, outage_seconds: float) -> Outcome:
    with Traffic(fleet, REQUESTS_PER_SECOND) as traffic:
        experiment = Experiment(fleet, traffic, outage_seconds)
        time.sleep(_STEADY_SECONDS)
        fault(experiment)
        time.sleep(_STEADY_SECONDS)
    calls = traffic.calls()
    failed = [call for call in calls if call.error]
    # A request that died with its gateway never ended, so it has no record to lose.
    ended = {call.request_id for call in calls if not call.error or "stream ended" in call.error}
    lost = _missing_records(fleet, ended)
    if fleet.lost_keys():
        experiment.violations.append("A stored key is gone.")
    if excess := _counted_twice(fleet):
        experiment.violations.append(f"The rollups differ from the request log by {excess}.")
    return Outcome(
        requests=len(calls),
        cut_off=sum(map(experiment.is_expected_failure, failed)),
        failures=[call.error for call in failed if not experiment.is_expected_failure(call)],
        seconds=experiment.seconds,
        records_lost=len(lost),
        violations=experiment.violations,
    )


def _missing_records(fleet: Fleet, request_ids: set[str]) -> set[str]:
    def missing() -> set[str]:
        rows = fleet.postgres.query("SELECT request_id FROM fleet_requestrecord")
        return request_ids - {row[0] for row in rows}

    with suppress(TimeoutError):
        fleet.await_usage()
        until(lambda: not missing(), "the last records", _RECORDS_SECONDS)
    return missing()


def _counted_twice(fleet: Fleet) -> int:
    """The log's unique ids forbid a second row, but the rollups would show a second write."""
    [(excess,)] = fleet.postgres.query(
        "SELECT sum(requests) - (SELECT count(*) FROM fleet_requestrecord) FROM fleet_rollup "
        "WHERE dimension = 'tenant' AND step = (SELECT max(step) FROM fleet_rollup)"
    )
    return int(excess)
