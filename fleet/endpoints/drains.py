"""Starts an endpoint's drain, and deletes the drains of endpoints that are gone."""

from collections.abc import Sequence

from bus.presence import WorkerHeartbeat
from fleet.catalog.publish import placements
from fleet.endpoints.status import Endpoint
from fleet.models import Deployment, Drain


def start_drain(endpoint: Endpoint) -> None:
    deployment = Deployment.objects.filter(destination__name=endpoint.destination).first()
    owner = {"deployment": deployment, "replica": endpoint.replica}
    Drain.objects.update_or_create(url=endpoint.url, defaults=owner)


def stale_drains(workers: Sequence[WorkerHeartbeat]) -> list[int]:
    """The drains of replicas that have stopped or moved. Another engine may get the same port."""
    urls = {(w.name, engine.name): engine.status.url for w in workers for engine in w.engines}

    def holds(drain: Drain, deployment: Deployment) -> bool:
        places = [(p.worker, p.name) for p in placements(deployment) if p.name == drain.replica]
        # The URL is unknown while the replica starts or its worker is absent. Keep the drain.
        return any(urls.get(place, "") in ("", drain.url) for place in places)

    drains = Drain.objects.exclude(deployment=None).select_related("deployment__destination")
    return [drain.pk for drain in drains if drain.deployment and not holds(drain, drain.deployment)]


def delete_stale_drains(workers: Sequence[WorkerHeartbeat]) -> None:
    """Deletes the drains of replicas that are gone. Call it inside `config_transaction()`."""
    Drain.objects.filter(pk__in=stale_drains(workers)).delete()
