"""Decides which worker runs each replica of a deployment."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from bus.presence import CPU, WorkerHeartbeat
from fleet.models import Deployment


class Fit(NamedTuple):
    """How one more replica would fit on a worker. Tuples sort with the best first."""

    lacks_memory: bool  # even once the models that may sleep have made way
    lacks_own_gpu: bool
    lacks_gpu_memory: bool  # on a CPU, or where the replica's size is unknown, it always does
    takes_turns: bool  # another model would have to sleep
    siblings: int
    replicas_per_gpu: float
    gpu_bytes_lacking: int  # negative where there are bytes to spare


def choose_workers(
    deployment: Deployment,
    live: Sequence[WorkerHeartbeat],
    others: Sequence[Deployment] = (),
    lost: Collection[str] = (),
) -> list[str]:
    """The worker of each replica. A replica stays where it can run: moving empties its cache."""
    if deployment.worker:
        return [deployment.worker] * deployment.replicas
    eligible = [w for w in live if deployment.is_allowed_on(w) and deployment.gpus <= _span(w)]
    chosen = list(deployment.placed_on[: deployment.replicas])
    if not eligible:
        return chosen
    chosen += [""] * (deployment.replicas - len(chosen))
    gone = {"", *lost, *(worker.name for worker in live if worker not in eligible)}
    states = {(w.name, e.name): e.status.state for w in eligible for e in w.engines}
    for replica, name in enumerate(chosen):
        state = states.get((name, deployment.engine_name(replica))) if states else None
        if name not in gone and state not in ("starting", "downloading", "loading", "failed"):
            continue
        siblings = chosen[:replica] + chosen[replica + 1 :]
        fits = {w.name: _fit(deployment, w, siblings.count(w.name), others) for w in eligible}
        best = min(fits, key=lambda worker: (fits[worker], worker))
        if name in gone or _should_move(fits[name], fits[best], has_failed=state == "failed"):
            chosen[replica] = best
    return chosen


def _should_move(here: Fit, best: Fit, *, has_failed: bool) -> bool:
    """For a replica that is not up, and so has no cache to lose."""
    if here.lacks_memory and not best.lacks_memory:
        return True
    shares_gpu = here.lacks_own_gpu and here.replicas_per_gpu > 0
    return has_failed and shares_gpu and not best.lacks_own_gpu


def _fit(
    deployment: Deployment, worker: WorkerHeartbeat, siblings: int, others: Sequence[Deployment]
) -> Fit:
    neighbours = [each for each in others for _ in range(each.placed_on.count(worker.name))]
    staying = [each for each in neighbours if each.idle_seconds is None] + [deployment] * siblings
    neighbours += [deployment] * siblings
    taken, gpus = sum(each.gpus for each in neighbours), _gpus(worker)
    needed, room = deployment.needed_bytes, _room(worker, neighbours, deployment.gpus)
    lacks_memory = needed > _room(worker, staying, deployment.gpus)
    return Fit(
        lacks_memory=lacks_memory,
        lacks_own_gpu=taken + deployment.gpus > gpus,
        lacks_gpu_memory=lacks_memory or not (needed and gpus),
        takes_turns=needed > room,
        siblings=siblings,
        replicas_per_gpu=taken / max(gpus, 1),
        gpu_bytes_lacking=needed - room if gpus else 0,
    )


def _room(worker: WorkerHeartbeat, replicas: Sequence[Deployment], span: int) -> int:
    """The bytes left on each of the `span` emptiest devices, with `replicas` spread over them."""
    rooms = sorted(
        (0 if d.problem else d.usable_bytes for d in worker.device_details), reverse=True
    )
    for replica in sorted(replicas, key=lambda each: -each.needed_bytes):
        for index, room in enumerate(rooms[: replica.gpus]):
            unknown = room if _gpus(worker) else 0  # a GPU engine takes what there is
            rooms[index] = max(0, room - (replica.needed_bytes or unknown))
        rooms.sort(reverse=True)
    return min(rooms[:span], default=0)


def _gpus(worker: WorkerHeartbeat) -> int:
    return sum(device != CPU for device in worker.devices)


def _span(worker: WorkerHeartbeat) -> int:
    """The most devices that one replica can have. CUDA gives a process one MIG slice."""
    return max(1, _gpus(worker) - sum(device.mig for device in worker.device_details))


def misplaced(live: Sequence[WorkerHeartbeat], lost: Collection[str] = ()) -> list[Deployment]:
    """The deployments whose placement should change, with `placed_on` updated but not saved."""
    deployments = list(Deployment.objects.select_related("destination").order_by("id"))
    changed = []
    for deployment in deployments:
        others = [each for each in deployments if each is not deployment]
        workers = choose_workers(deployment, live, others, lost)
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
