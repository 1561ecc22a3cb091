"""What `ace-fleet up` adds to a fleet: a first dev key, and a deployment with its alias."""

import itertools

import msgspec

from bus.catalog import EngineOptions
from bus.runtimes import ACE
from fleet.catalog.publish import config_transaction
from fleet.deployments.options import non_default
from fleet.deployments.placement import place
from fleet.models import Deployment, Destination, DevKey, ModelAlias, RoutingRule, Tenant
from fleet.models.tenants import DEFAULT_TENANT


def first_dev_key() -> str | None:
    """Issues a key, and returns its secret, only if there has never been one."""
    with config_transaction():
        if DevKey.objects.exists():
            return None
        return DevKey.issue(name="first-key", tenant=Tenant.named(DEFAULT_TENANT)).secret


def deploy_local(
    *,
    model: str | None,
    alias: str,
    replicas: int,
    worker: str,
    options: EngineOptions,
    prefill_replicas: int = 0,
) -> str | None:
    """Brings `up`'s own deployment, rule and alias in line with its flags, and nothing else."""
    with config_transaction():
        deployment = Deployment.objects.filter(made_by_up=True).first()
        if model is None:
            _unroute(keeping=None)
            if deployment:
                _retire(deployment)
        else:
            deployment = deployment or Deployment(destination=_new_destination(), made_by_up=True)
            deployment.model, deployment.replicas, deployment.worker = model, replicas, worker
            flags = msgspec.to_builtins(options) | {"prefill_replicas": prefill_replicas}
            deployment.runtime, deployment.options = ACE, non_default(flags, ACE)
            deployment.save()
            _unroute(keeping=_route(alias.strip(), deployment.destination))
        place(live=())
        return deployment.name if deployment and model is not None else None


def _new_destination() -> Destination:
    taken = set(Destination.objects.values_list("name", flat=True))
    names = itertools.chain(["local"], (f"local-{number}" for number in itertools.count(2)))
    return Destination.objects.create(name=next(n for n in names if n not in taken), engine=ACE)


def _route(name: str, destination: Destination) -> RoutingRule:
    alias = ModelAlias.objects.get_or_create(name=name, defaults={"made_by_up": True})[0]
    rule = alias.rules.filter(destination=destination, tenant=None, dev_key=None).first()
    return rule or alias.rules.create(destination=destination, made_by_up=True)


def _unroute(*, keeping: RoutingRule | None) -> None:
    RoutingRule.objects.filter(made_by_up=True).exclude(pk=keeping.pk if keeping else 0).delete()
    ModelAlias.objects.filter(made_by_up=True, rules=None, pins=None).delete()


def _retire(deployment: Deployment) -> None:
    if deployment.destination.rules.exists():  # the user's own rules still need the destination
        deployment.replicas = 0
        deployment.save()
    else:
        deployment.destination.delete()
