"""Holds the requests for deployments that sleep, and tells workers what is asked for."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from bus.catalog import PRIORITY_WEIGHTS, Destination, Priority
from bus.presence import Demand, HostedEngine
from gateway.endpoints.registry import Endpoints

# A replica stays awaited for this long after a request that hung up, or went to a fallback.
AWAITED_SECONDS = 3.0

# `wakes`: a replica sleeps, or is on its way down or up. `retries`: only ones whose last start
# failed are. `failed`: those wait out a pause. `awake`: nothing is gained by waiting.
SleepState = Literal["awake", "wakes", "retries", "failed"]


class Held(NamedTuple):
    """A request that waits for a deployment to wake."""

    priority: Priority
    arrived_at: float
    released: asyncio.Future[None]


def sleep_state(replicas: Sequence[HostedEngine]) -> SleepState:
    """Of a deployment that may sleep, and has no endpoint to send to."""
    down = [each for each in replicas if each.status.state != "ready"]
    if any(not each.cannot_start for each in down):
        return "wakes"
    if any(each.may_start for each in down):
        return "retries"
    return "failed" if down else "awake"


def first_to_wake(replicas: Sequence[HostedEngine]) -> str:
    """Only one replica is awaited, so that a wake takes no more from busy models than it must."""

    def rank(replica: HostedEngine) -> tuple[bool, bool, bool, str]:
        is_asleep = replica.status.state == "asleep"
        return not replica.may_start, replica.cannot_start, is_asleep, replica.name

    down = [each for each in replicas if each.status.state != "ready"]
    return min(down, key=rank).name if down else ""


class SleepingModels:
    def __init__(self, endpoints: Endpoints) -> None:
        self.held: dict[str, set[Held]] = defaultdict(set)  # by destination
        self.needs_publish = asyncio.Event()
        self.may_sleep: set[str] = set()
        self._endpoints = endpoints
        self._running: Counter[str] = Counter()
        self._asked_at: dict[str, float] = {}
        self._awaited_at: dict[str, float] = {}
        self._windows: dict[str, int] = {}

    def state(self, destination: str) -> SleepState:
        if destination not in self.may_sleep or self._has_endpoint(destination):
            return "awake"
        return sleep_state(self._endpoints.replicas(destination))

    def window(self, destination: str) -> int | None:
        """The window that its engines had, if it has none now."""
        if destination not in self.may_sleep or self._endpoints.of(destination):
            return None
        stated = (each.status.max_model_len for each in self._endpoints.replicas(destination))
        return max(stated, default=0) or self._windows.get(destination)

    def count_running(self, destination: str, change: int) -> None:
        self._running[destination] += change
        self._asked_at[destination] = time.monotonic()

    def wake(self, destination: str) -> None:
        if destination not in self._awaited_at:
            self.needs_publish.set()
        self._asked_at[destination] = self._awaited_at[destination] = time.monotonic()

    def update(self, destinations: Iterable[Destination], is_stopping: bool) -> None:
        """Releases the requests whose wait is over, the highest priority and the oldest first."""
        self.may_sleep = {each.name for each in destinations if each.may_sleep}
        for name in self.may_sleep:
            windows = [each.window for each in self._endpoints.of(name) if each.window]
            if windows:
                self._windows[name] = min(windows)
        for name, held in self.held.items():
            if held and (is_stopping or self.state(name) in ("awake", "failed")):
                for each in sorted(held, key=_release_order):
                    each.released.set_result(None)
                held.clear()
            elif held:
                self.wake(name)
        self._awaited_at = {
            name: at
            for name, at in self._awaited_at.items()
            if time.monotonic() - at < AWAITED_SECONDS and self.state(name) != "awake"
        }

    def demand(self) -> tuple[Demand, ...]:
        return tuple(map(self._demand_for, sorted(self.may_sleep)))

    def _demand_for(self, name: str) -> Demand:
        idle_seconds = None
        if self._running[name] or self.held.get(name):
            idle_seconds = 0.0
        elif name in self._asked_at:
            idle_seconds = time.monotonic() - self._asked_at[name]
        is_awaited = name in self._awaited_at
        return Demand(
            destination=name,
            idle_seconds=idle_seconds,
            awaited=first_to_wake(self._endpoints.replicas(name)) if is_awaited else "",
            in_use=self._endpoints.replicas_in_use(name),
        )

    def _has_endpoint(self, destination: str) -> bool:
        return any(not each.draining for each in self._endpoints.of(destination))


def _release_order(held: Held) -> tuple[int, float]:
    return -PRIORITY_WEIGHTS[held.priority], held.arrived_at
