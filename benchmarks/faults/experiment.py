"""One fault under load: what failed, how long recovery took, and what was lost."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from benchmarks.rig.fleet import REPLICAS, Fleet
from benchmarks.rig.process import until
from benchmarks.rig.traffic import Call, Traffic

REQUESTS_PER_SECOND = 5
_CALM_SECONDS = 1.5  # of load before the fault, and after recovery
_RECORDS_SECONDS = 45


@dataclass
class Outcome:
    requests: int
    cut_off: int  # they were running on the process that was killed
    failures: list[str]  # all others
    seconds: float
    records_lost: int
    broken_promises: list[str]


class Trial:
    """What a fault is given. It breaks something, then calls `recover`."""

    def __init__(self, fleet: Fleet, traffic: Traffic, outage_seconds: float) -> None:
        self.fleet = fleet
        self.traffic = traffic
        self.outage_seconds = outage_seconds
        self.seconds = 0.0
        self.broken_promises: list[str] = []
        self._engines = fleet.engines()
        self._victim, self._killed_at = "", 0.0

    def killed(self, url: str) -> None:
        """Requests that this gateway or engine already had may fail."""
        self._victim, self._killed_at = url, time.monotonic()

    def excuses(self, call: Call) -> bool:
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
            self.broken_promises.append("An engine that nothing had touched was started anew.")


Fault = Callable[[Trial], None]


def try_fault(fleet: Fleet, fault: Fault, outage_seconds: float) -> Outcome:
    with Traffic(fleet, REQUESTS_PER_SECOND) as traffic:
        trial = Trial(fleet, traffic, outage_seconds)
        time.sleep(_CALM_SECONDS)
        fault(trial)
        time.sleep(_CALM_SECONDS)
    calls = traffic.calls()
    failed = [call for call in calls if call.error]
    # A request that died with its gateway never ended, so it has no record to lose.
    ended = {call.request_id for call in calls if not call.error or "stream ended" in call.error}
    lost = _unstored(fleet, ended)
    if fleet.lost_keys():
        trial.broken_promises.append("A stored key is gone.")
    if excess := _counted_twice(fleet):
        trial.broken_promises.append(f"The rollups differ from the request log by {excess}.")
    return Outcome(
        requests=len(calls),
        cut_off=sum(map(trial.excuses, failed)),
        failures=[call.error for call in failed if not trial.excuses(call)],
        seconds=trial.seconds,
        records_lost=len(lost),
        broken_promises=trial.broken_promises,
    )


def _unstored(fleet: Fleet, request_ids: set[str]) -> set[str]:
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
