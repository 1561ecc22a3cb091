"""The memory, file descriptors, threads and CPU time of each process in a fleet."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import psutil

from benchmarks.rig.fleet import Fleet

_CHILD_NAMES = {
    "ace_fleet.asgi": "web server",
    "ace_fleet.launch.task_worker": "tasks",
    "workers.engine": "engine",
    "workers.process.reaper": "reaper",
}


class ResourceUsage(NamedTuple):
    megabytes: float  # resident, without file-backed pages, which the kernel may drop at any time
    descriptors: int
    threads: int
    cpu_seconds: float
    pid: int


def sample_usage(fleet: Fleet) -> dict[str, ResourceUsage]:
    readings = {name: _read(process) for name, process in _named(fleet)}
    return readings | {"postgres": _read_postgres(fleet)}


def _named(fleet: Fleet) -> Iterator[tuple[str, psutil.Process]]:
    for role in [*fleet.roles, fleet.redis]:
        parent, *children = role.process_tree()
        yield role.name, parent
        for child in children:
            with suppress(psutil.NoSuchProcess):
                for module in _CHILD_NAMES.keys() & child.cmdline():
                    yield f"{role.name}: {_CHILD_NAMES[module]}", child


def _read(process: psutil.Process) -> ResourceUsage:
    with process.oneshot():
        memory = process.memory_info()
        return ResourceUsage(
            megabytes=(memory.rss - getattr(memory, "shared", 0)) / 1e6,
            descriptors=process.num_fds(),
            threads=process.num_threads(),
            cpu_seconds=sum(process.cpu_times()[:4]),  # with that of children that have ended
            pid=process.pid,
        )


def _read_postgres(fleet: Fleet) -> ResourceUsage:
    """The sum over PostgreSQL's processes, which come and go with connections."""
    readings = []
    for process in fleet.postgres.process_tree():
        with suppress(psutil.NoSuchProcess):
            readings.append(_read(process))
    return ResourceUsage(*map(sum, zip(*readings, strict=True)))._replace(pid=readings[0].pid)
