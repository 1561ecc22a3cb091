"""The models that a dev key or a tenant is limited to."""

from collections import defaultdict
from typing import Any

from django.db import models
from django.db.models.signals import post_save, pre_delete
from django.dispatch import receiver

from fleet.models.keys import DevKey
from fleet.models.routing import ModelAlias
from fleet.models.tenants import Tenant

_HOLDER_FIELDS: dict[type, str] = {DevKey: "dev_key", Tenant: "tenant"}


class AllowedModel(models.Model):
    """One entry of a key's or a tenant's `models`: an alias, or else a name or a wildcard."""

    dev_key = models.ForeignKey(DevKey, models.CASCADE, related_name="allowed", null=True)
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="allowed", null=True)
    alias = models.ForeignKey(ModelAlias, models.SET_NULL, related_name="allowed", null=True)
    pattern = models.CharField(max_length=200, blank=True, default="", db_index=True)

    class Meta:
        ordering = ("id",)

    def __str__(self) -> str:
        return self.alias.name if self.alias else self.pattern

    @staticmethod
    def names_by_holder(holders: models.QuerySet[Any]) -> defaultdict[int, list[str]]:
        """The `models` of many keys or tenants, by id, in one query that builds no objects."""
        names, field = defaultdict(list), _HOLDER_FIELDS[holders.model]
        rows = AllowedModel.objects.filter(**{f"{field}__in": holders})
        for holder, alias, pattern in rows.values_list(field, "alias__name", "pattern"):
            names[holder].append(alias or pattern)
        return names

    @staticmethod
    def replace(holder: DevKey | Tenant, names: list[str]) -> None:
        aliases = ModelAlias.objects.in_bulk(names, field_name="name")
        holder.allowed.all().delete()
        AllowedModel.objects.bulk_create(
            AllowedModel(
                alias=aliases.get(name),
                pattern="" if name in aliases else name,
                **{_HOLDER_FIELDS[type(holder)]: holder},
            )
            for name in names
        )
        holder.refresh_from_db(fields=["allowed"])


@receiver(post_save, sender=ModelAlias)
def _link(instance: ModelAlias, **signal: Any) -> None:
    """A key or a tenant may name a model before its alias exists."""
    AllowedModel.objects.filter(pattern=instance.name).update(alias=instance, pattern="")


@receiver(pre_delete, sender=ModelAlias)
def _unlink(instance: ModelAlias, **signal: Any) -> None:
    """A deleted alias's name stays. With no entry left, its holder could use every model."""
    instance.allowed.update(pattern=instance.name)
