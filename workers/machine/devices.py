"""What this machine offers to engines, found without torch: its GPUs, or else its CPU."""

import math
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

import psutil
from msgspec import structs
from pynvml import NVMLError

from bus.presence import CPU, Device
from workers.machine.memory import available_host_bytes
from workers.machine.nvml import DriverError, Gpu, Inventory, read_inventory
from workers.machine.torch_build import installed_torch, torch_problem

DeviceChoice = Literal["auto", "cpu", "cuda"]


class NoGpu(Exception):
    """`--device cuda` found no GPU. The message says why."""


class Devices:
    """The devices of one worker. Which they are is fixed; their memory and load are read anew."""

    def __init__(self, choice: DeviceChoice = "auto") -> None:
        self.problem = ""  # why GPUs that the machine may have are not offered
        self._inventory = Inventory()
        try:
            if choice != "cpu":
                self._inventory = read_inventory()
        except DriverError as error:
            self.problem = str(error)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible_gpus(self._inventory.gpus, visible)
        if self._inventory.gpus and not gpus and visible not in ("", "-1"):
            self.problem = f"CUDA_VISIBLE_DEVICES={visible} names no GPU. See `nvidia-smi -L`."
        if choice == "cuda" and not gpus:
            cause = self.problem or "No NVIDIA GPU is visible to this process."
            raise NoGpu(f"{cause} To run on the CPU, pass --device cpu.")
        self.driver = self._inventory.driver
        self._gpus = {f"cuda:{index}": gpu for index, gpu in enumerate(gpus)}
        self.names = tuple(self._gpus) or (CPU,)
        self._torch = installed_torch() if gpus else None
        self.latest: dict[str, Device] = {}
        self.read()

    def read(self, in_use: Collection[str] = ()) -> None:
        """Updates `latest`. `in_use` names the devices on which the worker's engines hold memory.

        In a container NVML gives the host's process ids, which tell nobody's memory apart. So
        what other programs hold is measured while no engine is on the device.
        """
        devices = {}
        for name in self.names:
            device = self._read(name)
            others = device.total_bytes - device.free_bytes
            if name in in_use:
                others = min(others, self.latest[name].other_bytes)
            devices[name] = structs.replace(device, other_bytes=others)
        self.latest = devices

    def _read(self, name: str) -> Device:
        if name == CPU:
            total, free = _host_memory()
            return Device(
                name=CPU, total_bytes=total, free_bytes=free, load=psutil.cpu_percent() / 100
            )
        gpu = self._gpus[name]
        device = Device(
            name=name,
            product=gpu.product,
            uuid=gpu.uuid,
            mig=gpu.is_slice,
            capability=gpu.capability,
        )
        try:
            memory, load = gpu.memory(), gpu.load()
        except NVMLError as error:
            return structs.replace(
                device, problem=f"{name} does not answer ({error}). See what nvidia-smi says."
            )
        total, free = memory or _host_memory()
        return structs.replace(
            device, total_bytes=total, free_bytes=free, load=load, unified_memory=not memory
        )

    def ace_problem(self, name: str) -> str:
        """Why an ACE engine cannot run on this device. Other runtimes have a torch of their own."""
        return torch_problem(self._torch, self.driver, self.latest[name])

    def gpu_problem(self) -> str:
        return self.problem or next(filter(None, map(self.ace_problem, self.names)), "")

    def environment(self, names: Sequence[str]) -> dict[str, str]:
        """The variables under which a child process sees these devices and no other.

        Numbers are given where they are unambiguous, since older vLLM releases take no UUID.
        """
        gpus = [self._gpus[name] for name in names if name != CPU]
        by_number = self._inventory.same_numbering
        ids = [str(gpu.card_index) if by_number else gpu.uuid for gpu in gpus]
        return {"CUDA_VISIBLE_DEVICES": ",".join(ids), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def visible_gpus(gpus: Sequence[Gpu], visible: str | None) -> list[Gpu]:
    """The GPUs that CUDA_VISIBLE_DEVICES names: by nvidia-smi's number, or the start of a UUID.

    As in CUDA, the list ends at the first entry that names nothing.
    """
    if visible is None:
        return list(gpus)
    chosen: list[Gpu] = []
    for entry in map(str.strip, visible.split(",")):
        named = [gpu for gpu in gpus if _is_named(gpu, entry)]
        if len({gpu.card_index for gpu in named}) != 1:
            break
        chosen += [gpu for gpu in named if gpu not in chosen]
    return chosen


def _is_named(gpu: Gpu, entry: str) -> bool:
    if entry.startswith(("GPU-", "MIG-")):
        return gpu.uuid.startswith(entry) or gpu.card_uuid.startswith(entry)
    return entry == str(gpu.card_index)


def _host_memory() -> tuple[int, int]:
    return psutil.virtual_memory().total, available_host_bytes()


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
