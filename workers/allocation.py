"""Decides which of a worker's replicas start, on which devices, and which go to sleep.

`plan` is called several times a second, and keeps no state. A replica that it no longer names
for sleep, and whose process is still running, serves on.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import Literal

from bus.presence import CPU, Device

# `draining`: it gets no new requests, and its process still runs. `down`: it holds no memory.
Phase = Literal["down", "starting", "ready", "draining", "stopping"]

SHORTEST_TURN_SECONDS, LONGEST_TURN_SECONDS = 15.0, 60.0
SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 2.0, 30.0


@dataclass(frozen=True, kw_only=True)
class Replica:
    name: str
    deployment: str
    phase: Phase = "down"
    devices: Sequence[str] = ()  # those that it holds, or last held
    device_count: int = 1
    needed_bytes: float = 0  # on each device. 0: unknown. inf: as much as can be freed
    awaits_size: bool = False  # `needed_bytes` will soon be known
    idle_seconds: float | None = None  # None: it never sleeps
    load_seconds: float = 0.0  # that its last start took
    ready_for: float = 0.0
    idle_for: float = 0.0  # since its deployment's last request, and at most `ready_for`
    is_wanted: bool = False  # it is down, and should start
    awaited_for: float | None = None  # None: nothing waits for it, so it displaces no busy model

    def claim(self, device: Device) -> float:
        """The bytes that it is counted with. A GPU engine of unknown size takes what there is."""
        unknown = 0 if device.name == CPU else device.usable_bytes
        return min(self.needed_bytes, device.usable_bytes) or unknown

    def yields_to(self, other: "Replica") -> bool:
        """Whether it gives up its devices now. The longer it takes to load, the longer it stays."""
        if self.phase in ("starting", "stopping"):
            return self.phase == "stopping"
        if other.awaited_for is None:
            return self.idle_for >= LONGEST_TURN_SECONDS
        pause = min(max(self.load_seconds / 2, SHORTEST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
        turn = min(max(self.load_seconds * 2, SHORTEST_TURN_SECONDS), LONGEST_TURN_SECONDS)
        return self.idle_for >= pause or min(self.ready_for, other.awaited_for) >= turn


@dataclass(frozen=True)
class Plan:
    start: dict[str, list[str]] = field(default_factory=dict)  # the devices of each replica
    sleep: set[str] = field(default_factory=set)
    blocked_by: dict[str, list[str]] = field(default_factory=dict)  # whose room each waits for


@dataclass(frozen=True)
class _Option:
    """What it takes to start a replica on one device."""

    device: Device
    fits: bool  # once `displaced` have gone
    displaced: list[Replica]
    engines: int
    room: float


def plan(replicas: Sequence[Replica], devices: Sequence[Device]) -> Plan:
    """A replica that seems to fit nowhere is started all the same: its size is an estimate."""
    result = Plan(sleep={each.name for each in replicas if _is_idle(each)})
    holders = {
        device.name: [r for r in replicas if r.phase != "down" and device.name in r.devices]
        for device in devices
    }
    size_matters = len(devices) > 1 or len({each.deployment for each in replicas}) > 1
    reserved: set[str] = set()  # for a replica that has waited longer
    for replica in sorted((each for each in replicas if each.is_wanted), key=_precedence):
        if replica.awaits_size and size_matters:
            continue
        usable = [each for each in devices if not each.mig or replica.device_count == 1] or devices
        options = [_option(replica, each, holders[each.name]) for each in usable]
        options.sort(key=lambda option: _cost(replica, option, reserved))
        chosen = options[: replica.device_count]
        names = [option.device.name for option in chosen]
        displaced = {each.name: each for option in chosen for each in option.displaced}
        if not displaced and reserved.isdisjoint(names):
            result.start[replica.name] = names
            for name in names:
                holders[name].append(_starting(replica))
            continue
        result.blocked_by[replica.name] = sorted({each.deployment for each in displaced.values()})
        if reserved.isdisjoint(names) and _all_yield(displaced.values(), replica):
            result.sleep.update(displaced)
        if replica.awaited_for is not None:
            reserved.update(names)
    return result


def _is_idle(replica: Replica) -> bool:
    is_up = replica.phase in ("ready", "draining")
    return is_up and replica.idle_seconds is not None and replica.idle_for >= replica.idle_seconds


def _precedence(replica: Replica) -> tuple[bool, float, bool]:
    """The longest wait goes first. Of those that nothing waits for, those that never sleep."""
    waited = replica.awaited_for
    return waited is None, -(waited or 0), replica.idle_seconds is not None


def _starting(replica: Replica) -> Replica:
    return replace(replica, phase="starting", ready_for=0, idle_for=0)


def _option(replica: Replica, device: Device, holders: list[Replica]) -> _Option:
    """Displaces the longest idle, until the replica fits or none that may sleep is left.

    Claims count memory that engines have yet to take. Free memory shows what they have taken
    beyond their claims, and what other programs hold.
    """
    unclaimed = device.usable_bytes - sum(each.claim(device) for each in holders)
    room = before = min(unclaimed, device.free_bytes)
    needed = replica.needed_bytes or replica.claim(device)
    if not needed:
        return _Option(device, True, [], len(holders), room)
    displaced = []
    for holder in sorted(holders, key=lambda each: (each.phase != "stopping", -each.idle_for)):
        may_sleep = holder.idle_seconds is not None and holder.deployment != replica.deployment
        if room < needed and (may_sleep or holder.phase == "stopping"):
            displaced.append(holder)
            room += holder.claim(device)
    if len(displaced) == len(holders) > 0:
        room = device.usable_bytes
    return _Option(device, room >= needed, displaced, len(holders), before)


def _cost(replica: Replica, option: _Option, reserved: set[str]) -> tuple[float, ...]:
    name, displaced = option.device.name, option.displaced
    return (
        bool(option.device.problem),
        not option.fits,
        name in reserved,
        not _all_yield(displaced, replica),
        sum(each.phase in ("starting", "ready") for each in displaced),
        option.engines,
        -min((each.idle_for for each in displaced), default=inf),
        name not in replica.devices,
        -option.room,
    )


def _all_yield(holders: Iterable[Replica], to: Replica) -> bool:
    return all(each.yields_to(to) for each in holders)
