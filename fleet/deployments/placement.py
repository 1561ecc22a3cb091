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
    """The worker of each replica. A replica stays where it can run: moving empties its cache.

    `elsewhere` counts the devices that other deployments take on each worker.
    """
    if deployment.worker:
        return [deployment.worker] * deployment.replicas
    span = _gpus_per_replica(deployment)
    eligible = [w for w in live if deployment.runtime in w.runtimes and span <= max(_gpus(w), 1)]
    chosen = list(deployment.placed_on[: deployment.replicas])

    def taken_on(worker: WorkerHeartbeat) -> int:
        return chosen.count(worker.name) * span + elsewhere[worker.name]

    def load(worker: WorkerHeartbeat) -> tuple[bool, int, float, str]:
        own, taken, gpus = chosen.count(worker.name), taken_on(worker), _gpus(worker)
        return taken + span > gpus, own, taken / max(gpus, 1), worker.name

    failing_on = {
        (worker.name, engine.name): worker
        for worker in eligible
        for engine in worker.engines
        if engine.status.state == "failed"
    }

    def needs_own_gpu(replica: int) -> bool:
        """Whether the replica fails on a shared GPU while another worker has a free one."""
        worker = failing_on and failing_on.get((chosen[replica], deployment.engine_name(replica)))
        if not worker or not 0 < _gpus(worker) < taken_on(worker):
            return False
        return any(taken_on(other) + span <= _gpus(other) for other in eligible)

    if eligible:
        ineligible = {*lost, *(worker.name for worker in live if worker not in eligible)}
        chosen += [""] * (deployment.replicas - len(chosen))
        for replica, name in enumerate(chosen):
            if not name or name in ineligible or needs_own_gpu(replica):
                chosen[replica] = min(eligible, key=load).name
    return chosen


def _gpus_per_replica(deployment: Deployment) -> int:
    return int(deployment.options.get("gpus") or 1)


def _gpus(worker: WorkerHeartbeat) -> int:
    return sum(device != "cpu" for device in worker.devices)


def misplaced(live: Sequence[WorkerHeartbeat], lost: Collection[str] = ()) -> list[Deployment]:
    """The deployments whose placement should change, with `placed_on` updated but not saved."""
    deployments = list(Deployment.objects.order_by("id"))
    changed = []
    for deployment in deployments:
        others = (each for each in deployments if each is not deployment)
        elsewhere = Counter(
            worker for each in others for worker in each.placed_on * _gpus_per_replica(each)
        )
        workers = choose_workers(deployment, live, elsewhere, lost)
        if workers != deployment.placed_on:
            deployment.placed_on = workers
            changed.append(deployment)
    return changed


def place(live: Sequence[WorkerHeartbeat], lost: Collection[str] = ()) -> None:
    """Saves the placements that should change. Call it inside `config_transaction()`."""
    Deployment.objects.bulk_update(misplaced(live, lost), ["placed_on"])


class AbsenceTimer:
    """Reports a name as lost once it has been absent for GRACE_SECONDS, longer than a restart."""

    GRACE_SECONDS = 10.0  # after its heartbeat has expired

    def __init__(self) -> None:
        self._since: dict[str, float] = {}

    def lost(self, absent: Collection[str], now: float) -> set[str]:
        self._since = {name: self._since.get(name, now) for name in absent}
        return {name for name, since in self._since.items() if now - since > self.GRACE_SECONDS}
