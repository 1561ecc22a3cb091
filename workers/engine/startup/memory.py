"""Decide how many tokens the KV pool holds, from the memory that is really free."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from workers.engine.errors import StartupError

CPU_DEFAULT_TOKENS = 65_536
SMALLEST_DEFAULT_TOKENS = 2_048
WORKING_BYTES = 256 << 20  # activations, logits and buffers

# For cgroups v2 and v1: the mount, the limit, the usage, and the part that can be reclaimed.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


@dataclass(frozen=True, slots=True)
class Footprint:
    weight_bytes: int
    token_bytes: int


def pool_tokens(
    model: Footprint, asked: int | None, available: int, neighbours: int, *, on_cpu: bool
) -> int:
    """The size that was asked for if it fits, or by default a share of what is free."""
    fixed = model.weight_bytes + WORKING_BYTES
    tokens = asked
    if tokens is None:
        spare = (available // neighbours - fixed) // model.token_bytes
        share = min(spare // 2, CPU_DEFAULT_TOKENS) if on_cpu else spare * 9 // 10
        tokens = max(share, SMALLEST_DEFAULT_TOKENS)
    if fixed + tokens * model.token_bytes <= available:
        return tokens
    fits = (available - fixed) // model.token_bytes
    way_out = f"lower --kv-tokens to {fits} or less" if fits >= 256 else "choose a smaller --model"
    raise StartupError(
        f"Not enough memory: the model needs {fixed >> 20:,} MB and a KV pool of {tokens:,} tokens "
        f"{tokens * model.token_bytes >> 20:,} MB, but {available >> 20:,} MB is available; "
        f"{way_out}."
    )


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
