"""Takes a snapshot of the audited models. A new model field is included automatically."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from django.db.models import Q, QuerySet

from fleet import models
from fleet.audit.changes import Fields, Hidden, Reference, Snapshot, Stored

# Columns that are not audited.
_BOOKKEEPING = {
    *("id", "created_at", "made_by_up", "placed_on", "resolved", "hint", "ref", "last_login")
}
_BOOKKEEPING |= {"last_replicas", "namespace"}
_BOOKKEEPING |= {"last_delivery", "is_all_hashed"}
_PIN_TEXT = {"encrypted_prefix", "fingerprint"}  # large, and it never changes
_UNUSED = {"date_joined", "is_active", "is_staff", "is_superuser"}
_SECRET_WORDS = {"digest", "encrypted", "password", "secret"}
_NAMED_BY: dict[object, str] = {models.User: "username", models.Deployment: "destination__name"}
_LABELS = {
    "digest": "secret",
    "encrypted_queries": "endpoint_secrets",
    "encrypted_url": "url_secret",
}


@dataclass(frozen=True)
class Watched:
    kind: str
    objects: QuerySet[Any]
    name: str = "{name}"  # a format over its columns

    def read(self) -> Iterator[tuple[int, Stored]]:
        columns = self.objects.model._meta.concrete_fields
        skipped = _BOOKKEEPING | _PIN_TEXT | _UNUSED
        kept = [column for column in columns if column.name not in skipped]
        names_of_related = {
            column.name: f"{column.name}__{_NAMED_BY.get(related, 'name')}"
            for column in kept
            if (related := column.related_model)
        }
        plain = [column.name for column in kept]
        secret = [name for name in plain if _SECRET_WORDS.intersection(name.split("_"))]
        for row in self.objects.order_by("id").values("id", *plain, *names_of_related.values()):
            fields: Fields = {name: row[name] for name in plain}
            for name, lookup in names_of_related.items():
                fields[name] = row[name] and Reference(row[name], row[lookup])
            for name in secret:
                fields[_LABELS.get(name, name.removeprefix("encrypted_"))] = Hidden(
                    fields.pop(name)
                )
            yield row["id"], Stored(self.name.format_map(row), fields)


class WatchedWithModels(Watched):
    """A key's or a tenant's `models` are rows of another table."""

    def read(self) -> Iterator[tuple[int, Stored]]:
        names = models.AllowedModel.names_by_holder(self.objects)
        for pk, stored in super().read():
            yield pk, Stored(stored.name, stored.fields | {"models": names[pk]})


class WatchedUsers(Watched):
    """A user's `tenants` are rows of another table. Ids keep a renamed tenant from counting."""

    def read(self) -> Iterator[tuple[int, Stored]]:
        tenants = defaultdict(list)
        rows = models.User.tenants.through.objects.order_by("tenant")
        for user, tenant, name in rows.values_list("user", "tenant", "tenant__name"):
            tenants[user].append(Reference(tenant, name))
        for pk, stored in super().read():
            yield pk, Stored(stored.name, stored.fields | {"tenants": tenants[pk]})


WATCHED = (
    Watched("destination", models.Destination.objects.all()),
    Watched("deployment", models.Deployment.objects.all(), "{destination__name}"),
    Watched("drain", models.Drain.objects.all(), "{url}"),
    Watched("model_alias", models.ModelAlias.objects.all()),
    WatchedWithModels("tenant", models.Tenant.objects.all()),
    WatchedWithModels("dev_key", models.DevKey.unrevoked()),
    Watched(
        "routing_rule",
        models.RoutingRule.objects.all(),
        "{model_alias__name} → {destination__name}",
    ),
    Watched("pin", models.Pin.objects.all(), "{model_alias__name} for {tenant__name}"),
    Watched("settings", models.UsageSettings.objects.all(), "usage"),
    WatchedUsers("user", models.User.objects.all(), "{username}"),
    Watched("webhook", models.Webhook.objects.all()),
    Watched("api_token", models.ApiToken.objects.all()),
)


def snapshot(keys: Q) -> Snapshot:
    """Of the dev keys, which may be many, it reads only those that match `keys`."""
    watched = (
        replace(each, objects=each.objects.filter(keys)) if each.kind == "dev_key" else each
        for each in WATCHED
    )
    return {(each.kind, pk): stored for each in watched for pk, stored in each.read()}
