"""What each process of a fleet holds and has spent, by a name that says its part."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import psutil

from benchmarks.rig.fleet import Fleet

_PARTS = {
    "ace_fleet.asgi": "web server",
    "ace_fleet.launch.task_worker": "tasks",
    "workers.engine": "engine",
    "workers.process.reaper": "guard",
}


class Reading(NamedTuple):
    megabytes: float  # resident, less what a file backs: the kernel takes that back as it likes
    descriptors: int
    threads: int
    cpu_seconds: float
    pid: int


def census(fleet: Fleet) -> dict[str, Reading]:
    readings = {name: _read(process) for name, process in _named(fleet)}
    return readings | {"postgres": _read_postgres(fleet)}


def _named(fleet: Fleet) -> Iterator[tuple[str, psutil.Process]]:
    for role in [*fleet.roles, fleet.redis]:
        parent, *children = role.family()
        yield role.name, parent
        for child in children:
            with suppress(psutil.NoSuchProcess):
                for module in _PARTS.keys() & child.cmdline():
                    yield f"{role.name}: {_PARTS[module]}", child


def _read(process: psutil.Process) -> Reading:
    with process.oneshot():
        memory = process.memory_info()
        return Reading(
            megabytes=(memory.rss - getattr(memory, "shared", 0)) / 1e6,
            descriptors=process.num_fds(),
            threads=process.num_threads(),
            cpu_seconds=sum(process.cpu_times()[:4]),  # with that of children that have ended
            pid=process.pid,
        )


def _read_postgres(fleet: Fleet) -> Reading:
    """Its processes come and go with their connections, so they count as one."""
    readings = []
    for process in fleet.postgres.family():
        with suppress(psutil.NoSuchProcess):
            readings.append(_read(process))
    return Reading(*map(sum, zip(*readings, strict=True)))._replace(pid=readings[0].pid)
