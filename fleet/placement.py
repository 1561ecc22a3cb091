"""Decides which worker runs each replica of a deployment."""

from collections import Counter
from collections.abc import Collection, Sequence

from bus.presence import WorkerHeartbeat
from fleet.models import Deployment


def choose_workers(
    deployment: Deployment,
    live: Sequence[WorkerHeartbeat],
    elsewhere: Counter[str],
    lost: Collection[str] = (),
) -> list[str]:
    """A placed replica stays while it can run, since moving it would empty its cache.

    `elsewhere` counts the engines of other deployments on each worker.
    """
    if deployment.worker:
        return [deployment.worker] * deployment.replicas
    able = [worker for worker in live if deployment.runtime in worker.runtimes]
    chosen = list(deployment.placed_on[: deployment.replicas])

    def crowding(worker: WorkerHeartbeat) -> tuple[bool, int, float, str]:
        own, gpus = chosen.count(worker.name), sum(device != "cpu" for device in worker.devices)
        engines = own + elsewhere[worker.name]
        return engines >= gpus, own, engines / max(gpus, 1), worker.name

    if able:
        unable = {*lost, *(worker.name for worker in live if worker not in able)}
        chosen += [""] * (deployment.replicas - len(chosen))
        for replica, name in enumerate(chosen):
            if not name or name in unable:
                chosen[replica] = min(able, key=crowding).name
    return chosen


def misplaced(live: Sequence[WorkerHeartbeat], lost: Collection[str] = ()) -> list[Deployment]:
    """The deployments whose replicas should be placed otherwise: changed, but not yet saved."""
    deployments = list(Deployment.objects.order_by("id"))
    changed = []
    for deployment in deployments:
        others = (each for each in deployments if each is not deployment)
        elsewhere = Counter(worker for each in others for worker in each.placed_on)
        workers = choose_workers(deployment, live, elsewhere, lost)
        if workers != deployment.placed_on:
            deployment.placed_on = workers
            changed.append(deployment)
    return changed


def place(live: Sequence[WorkerHeartbeat], lost: Collection[str] = ()) -> None:
    """Call it inside `changing()`."""
    Deployment.objects.bulk_update(misplaced(live, lost), ["placed_on"])


class Absences:
    """Tells a worker that is lost from one that is only restarting."""

    PATIENCE_SECONDS = 120.0

    def __init__(self) -> None:
        self._since: dict[str, float] = {}

    def lost(self, absent: Collection[str], now: float) -> set[str]:
        self._since = {name: self._since.get(name, now) for name in absent}
        return {name for name, since in self._since.items() if now - since > self.PATIENCE_SECONDS}
