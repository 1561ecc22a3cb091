"""The page of workers: each one's devices, and the engines on them."""

from dataclasses import dataclass

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from bus.presence import CPU, Device, HostedEngine, WorkerHeartbeat
from bus.runtimes import build_title
from fleet.endpoints.status import Presence
from fleet.models import Deployment

_DRIVER_BYTES = 1 << 30

LinkedEngine = tuple[HostedEngine, int | None]  # with its deployment's id


@dataclass(frozen=True)
class DeviceRow:
    device: Device
    engines: list[LinkedEngine]

    @property
    def used_bytes(self) -> int:
        return self.device.total_bytes - self.device.free_bytes

    @property
    def is_shared(self) -> bool:
        """Whether other programs hold more of a GPU than its driver does."""
        return self.device.name != CPU and self.device.other_bytes > _DRIVER_BYTES


@dataclass(frozen=True)
class WorkerRow:
    worker: WorkerHeartbeat
    deployment_ids: dict[str, int]

    @property
    def runtimes(self) -> list[str]:
        return [build_title(name) for name in self.worker.runtimes]

    @property
    def devices(self) -> list[DeviceRow]:
        details = {each.name: each for each in self.worker.device_details}
        return [
            DeviceRow(details.get(name) or Device(name=name), self._engines_on(name))
            for name in self.worker.devices
        ]

    @property
    def without_device(self) -> list[LinkedEngine]:
        """The engines that sleep, or wait for room."""
        return self._engines_on("")

    def _engines_on(self, device: str) -> list[LinkedEngine]:
        return [
            (each, self.deployment_ids.get(each.deployment))
            for each in self.worker.engines
            if device in each.device.split(",")
        ]

    @property
    def crowded(self) -> bool:
        """Whether CPU engines, which keep their threads as others join, exceed the cores."""
        threads = [e.threads for e in self.worker.engines if e.device == "cpu" and e.threads]
        return sum(threads) > max(self.worker.cores, len(threads))


def index(request: HttpRequest) -> HttpResponse:
    ids = dict(Deployment.objects.values_list("destination__name", "id"))
    rows = [WorkerRow(worker, ids) for worker in Presence.now().workers]
    return render(request, "workers/index.html", {"section": "workers", "rows": rows})
