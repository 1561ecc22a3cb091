"""What this machine offers to engines, found without torch, and each engine's share of it."""

import math
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

import psutil


def find_devices() -> tuple[str, ...]:
    """NVIDIA GPUs, numbered as torch will number them; without any, the CPU."""
    try:
        listing = subprocess.run(
            ["nvidia-smi", "--list-gpus"], capture_output=True, text=True, timeout=20, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ("cpu",)
    count = sum(line.startswith("GPU ") for line in listing.splitlines())
    named = _visible_gpus()
    if named is not None:
        count = min(count, len(named))
    return tuple(f"cuda:{index}" for index in range(count)) or ("cpu",)


def visible_as(devices: Sequence[str]) -> str:
    """The CUDA_VISIBLE_DEVICES under which a child sees these devices and no other."""
    indexes = [device.removeprefix("cuda:") for device in devices if device != "cpu"]
    named = _visible_gpus()
    return ",".join(named[int(index)] if named else index for index in indexes)


def _visible_gpus() -> list[str] | None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return None
    return [name for name in map(str.strip, visible.split(",")) if name not in ("", "-1")]


def count_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    cgroup = Path("/sys/fs/cgroup/cpu.max")
    if cgroup.exists():
        quota, period = cgroup.read_text().split()
        if quota != "max":
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def least_used(devices: Sequence[str], taken: Sequence[str], count: int) -> list[str]:
    """The `count` devices that run the fewest engines, or all devices if there are fewer."""
    return sorted(devices, key=taken.count)[:count]
