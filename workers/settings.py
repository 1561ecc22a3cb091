"""What a worker is told on its command line. No catalog can change it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from workers.machine.devices import DeviceChoice


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    name: str
    data_dir: Path
    host: str = "127.0.0.1"  # where the worker and its engines listen
    advertise: str = "127.0.0.1"  # where gateways reach them
    port: int = 0  # of the worker's /metrics
    device: DeviceChoice = "auto"
    executables: Mapping[str, Path] = field(default_factory=dict)
    allow_extra_args: bool = False  # whether a deployment's `extra_args` and `env` may be used
