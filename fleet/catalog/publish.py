"""Turns the stored configuration into the catalog, and publishes it after each change."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import msgspec
from django.db import transaction
from django.db.models import Q, QuerySet

from bus import catalog as wire
from bus.link import BusError
from bus.money import to_nanos
from bus.runtimes import AUTO
from bus.spending import tenant_account
from bus.topics import CATALOG
from fleet import models
from fleet.audit.changes import Change
from fleet.audit.log import audited
from fleet.clients.bus import on_bus
from fleet.models.keys import EVERY_KEY, effective_priority

NOT_IN_FORCE = (
    "Saved, but not yet in force: Redis cannot be reached. "
    "Gateways and workers get the change as soon as it is back."
)


@contextmanager
def config_transaction(keys: Q = EVERY_KEY) -> Iterator[list[Change]]:
    """Wraps every configuration change, to make it atomic, serialized and audited.

    A change to one dev key names it in `keys`, so that the audit need not read the others.
    """
    with transaction.atomic():
        models.Installation.objects.update(catalog_version=secrets.token_hex(8))  # locks the row
        with audited(keys) as changes:
            yield changes


def publish() -> bool:
    """Publishes the catalog. Returns False if Redis is down; the reconciler then retries."""
    try:
        with transaction.atomic():
            # The lock keeps an older catalog from overtaking a newer one on the way to Redis.
            catalog = build_catalog(
                models.Installation.objects.select_for_update().get().catalog_version
            )
            on_bus(lambda link: link.publish(CATALOG, [catalog]))
    except BusError:
        return False
    return True


def build_catalog(version: str = "") -> wire.Catalog:
    deployments = models.Deployment.objects.select_related("destination")
    return wire.Catalog(
        version=version,
        keys=catalog_keys(),
        tenants=catalog_tenants(),
        aliases=tuple(models.ModelAlias.objects.order_by("id").values_list("name", flat=True)),
        prices={alias.name: _prices(alias) for alias in models.ModelAlias.priced()},
        rules=catalog_rules(),
        destinations=catalog_destinations(),
        draining=tuple(models.Drain.objects.order_by("id").values_list("url", flat=True)),
        placements=tuple(p for each in deployments.order_by("id") for p in placements(each)),
        hash_end_users=models.UsageSettings.current().hash_end_users,
        token_digests=token_digests(),
    )


def token_digests() -> tuple[str, ...]:
    return tuple(models.ApiToken.usable().order_by("id").values_list("digest", flat=True))


def catalog_destinations() -> tuple[wire.Destination, ...]:
    stored = models.Destination.objects.select_related("deployment")
    return tuple(map(_destination, stored.order_by("id")))


def catalog_rules() -> tuple[wire.Rule, ...]:
    stored = models.RoutingRule.objects.select_related("model_alias", "destination", "tenant")
    return tuple(map(_rule, stored.order_by("id")))


def catalog_key(key: models.DevKey) -> wire.DevKey:
    return _keys(models.DevKey.objects.filter(pk=key.pk))[0]


def catalog_keys(keys: Q = EVERY_KEY) -> tuple[wire.DevKey, ...]:
    return _keys(models.DevKey.unrevoked().filter(keys).order_by("id"))


def _keys(stored: QuerySet[models.DevKey]) -> tuple[wire.DevKey, ...]:
    """Reads plain rows, since building the model objects takes several times as long."""
    allowed = models.AllowedModel.names_by_holder(stored)
    rows = stored.values_list(
        *("id", "name", "digest", "tenant__name", "prefix_kv_cache", "radix_cache_attention"),
        *("rpm", "tpm", "max_concurrent", "budget", "budget_period", "expires_at"),
        *("priority", "owner__role", "tenant__max_priority"),
        named=True,
    )
    return tuple(
        wire.DevKey(
            id=row.id,
            name=row.name,
            digest=row.digest,
            tenant=row.tenant__name,
            skills=wire.Skills(row.prefix_kv_cache, row.radix_cache_attention),
            models=tuple(allowed.get(row.id, ())),
            rpm=row.rpm,
            tpm=row.tpm,
            max_concurrent=row.max_concurrent,
            budget=_budget(row.budget),
            budget_period=row.budget_period,
            priority=effective_priority(row.priority, row.owner__role, row.tenant__max_priority),
            expires_at=row.expires_at and row.expires_at.timestamp(),
        )
        for row in cast(Iterable[Any], rows)
    )


def catalog_tenants() -> tuple[wire.Tenant, ...]:
    stored = models.Tenant.objects.order_by("id")
    allowed = models.AllowedModel.names_by_holder(stored)
    as_stored = ("name", "namespace", "rpm", "tpm", "budget_period")
    return tuple(
        wire.Tenant(
            id=tenant_account(row["id"]),
            **{name: row[name] for name in as_stored},
            models=tuple(allowed[row["id"]]),
            budget=_budget(row["budget"]),
        )
        for row in stored.values("id", *as_stored, "budget")
    )


def _budget(amount: float | None) -> int | None:
    return None if amount is None else to_nanos(amount)


def _prices(alias: models.ModelAlias) -> wire.Prices:
    cached = alias.input_price if alias.cached_price is None else alias.cached_price
    given = (alias.input_price, cached, alias.output_price)
    return wire.Prices(*(to_nanos(price or 0) for price in given))


def _rule(rule: models.RoutingRule) -> wire.Rule:
    return wire.Rule(
        id=rule.pk,
        model_alias=rule.model_alias.name,
        destination=rule.destination.name,
        upstream_model=rule.upstream_model,
        weight=rule.weight,
        priority=rule.priority,
        tenant=rule.tenant.name if rule.tenant else None,
        dev_key=rule.dev_key_id,
        overflow_after_seconds=rule.overflow_after_seconds,
    )


def _destination(destination: models.Destination) -> wire.Destination:
    return wire.Destination(
        name=destination.name,
        endpoints=tuple(destination.endpoints),
        hosted=destination.hosted,
        may_sleep=destination.hosted and destination.deployment.idle_seconds is not None,
        task=cast(wire.Task, destination.deployment.task) if destination.hosted else "generate",
        engine=destination.engine,
        encrypted_api_key=destination.encrypted_api_key,
        encrypted_headers=destination.encrypted_headers,
        encrypted_queries=destination.encrypted_queries,
        kv_capacity_tokens=destination.kv_capacity_tokens,
        allowed_fields=tuple(destination.allowed_fields),
        max_in_flight=destination.max_in_flight,
        max_queue_seconds=destination.max_queue_seconds,
        media_urls=cast(wire.MediaUrls, destination.media_urls),
        tenant_mark=cast(wire.TenantMark, destination.tenant_mark),
    )


def placements(deployment: models.Deployment) -> list[wire.Placement]:
    runtime, options = deployment.resolved_runtime, deployment.resolved_options
    if runtime == AUTO:
        return []
    # A change of it restarts the engines, so only those that act on it are given it.
    media_urls = deployment.destination.media_urls if runtime in ("vllm", "sglang") else "none"
    return [
        wire.Placement(
            name=deployment.engine_name(replica),
            deployment=deployment.name,
            worker=worker,
            model=deployment.model,
            options=msgspec.convert(options, wire.EngineOptions),
            runtime=runtime,
            program_options=msgspec.convert(options, wire.ProgramOptions),
            encrypted_env=deployment.encrypted_env,
            media_urls=cast(wire.MediaUrls, media_urls),
            role=deployment.role(replica),
            idle_seconds=deployment.idle_seconds,
            needed_bytes=deployment.needed_bytes,
            is_being_sized=not deployment.resolved,
            deployment_uid=deployment.uid,
        )
        for replica, worker in enumerate(deployment.placed_on)
    ]
