"""Find how much host memory is really free, within the limits of a container."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# For cgroups v2 and v1: the mount, the limit, the usage, and the part that can be reclaimed.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def available_host_bytes() -> int:
    rooms = cgroup_rooms(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return min([psutil.virtual_memory().available, *rooms])


def cgroup_rooms(membership: Path, root: Path) -> Iterator[int]:
    """The bytes left under each memory limit that binds this process: its own, and those above."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        mount, limit, usage, reclaimable = _CGROUP_FILES[controller]
        own = Path(group.lstrip("/"))
        for folder in (root / mount / level for level in (own, *own.parents)):
            with suppress(OSError, ValueError):  # not visible from here, or "max"
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield max(0, room + int(stats.get(reclaimable, 0)))
