"""The page of workers: each one's devices, and the engines on them."""

from dataclasses import dataclass

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from bus.presence import HostedEngine, WorkerHeartbeat
from bus.runtimes import build_title
from fleet.endpoints.status import Presence
from fleet.models import Deployment


@dataclass(frozen=True)
class WorkerRow:
    worker: WorkerHeartbeat
    deployment_ids: dict[str, int]

    @property
    def runtimes(self) -> list[str]:
        return [build_title(name) for name in self.worker.runtimes]

    @property
    def devices(self) -> list[tuple[str, list[tuple[HostedEngine, int | None]]]]:
        engines = [(each, self.deployment_ids.get(each.deployment)) for each in self.worker.engines]
        return [
            (d, [pair for pair in engines if d in pair[0].device.split(",")])
            for d in self.worker.devices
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
