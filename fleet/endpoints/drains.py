"""Draining an endpoint, and ending the drain when that endpoint is no more."""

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
    """Those of hosted engines that were stopped or have moved: another may be given their port."""
    urls = {(w.name, engine.name): engine.status.url for w in workers for engine in w.engines}

    def holds(drain: Drain, deployment: Deployment) -> bool:
        places = [(p.worker, p.name) for p in placements(deployment) if p.name == drain.replica]
        # While it starts, or its worker is not heard from, nothing is known of its URL.
        return any(urls.get(place, "") in ("", drain.url) for place in places)

    drains = Drain.objects.exclude(deployment=None).select_related("deployment__destination")
    return [drain.pk for drain in drains if drain.deployment and not holds(drain, drain.deployment)]


def delete_stale_drains(workers: Sequence[WorkerHeartbeat]) -> None:
    """Call it inside `config_transaction()`."""
    Drain.objects.filter(pk__in=stale_drains(workers)).delete()
