"""The models that a dev key is limited to."""

from collections import defaultdict
from typing import Any

from django.db import models
from django.db.models.signals import post_save, pre_delete
from django.dispatch import receiver

from fleet.models.keys import DevKey
from fleet.models.routing import ModelAlias


class AllowedModel(models.Model):
    """One entry of a key's `models`: an alias, or else a name or wildcard that no alias has."""

    dev_key = models.ForeignKey(DevKey, models.CASCADE, related_name="allowed")
    alias = models.ForeignKey(ModelAlias, models.SET_NULL, related_name="allowed", null=True)
    pattern = models.CharField(max_length=200, blank=True, default="", db_index=True)

    class Meta:
        ordering = ("id",)

    def __str__(self) -> str:
        return self.alias.name if self.alias else self.pattern

    @staticmethod
    def names_by_key(keys: models.QuerySet[DevKey]) -> defaultdict[int, list[str]]:
        """The `models` of many keys, by id, in one query that builds no objects."""
        names = defaultdict(list)
        rows = AllowedModel.objects.filter(dev_key__in=keys)
        for key, alias, pattern in rows.values_list("dev_key", "alias__name", "pattern"):
            names[key].append(alias or pattern)
        return names

    @staticmethod
    def replace(key: DevKey, names: list[str]) -> None:
        aliases = ModelAlias.objects.in_bulk(names, field_name="name")
        key.allowed.all().delete()
        AllowedModel.objects.bulk_create(
            AllowedModel(
                dev_key=key, alias=aliases.get(name), pattern="" if name in aliases else name
            )
            for name in names
        )
        key.refresh_from_db(fields=["allowed"])


@receiver(post_save, sender=ModelAlias)
def _link(instance: ModelAlias, **signal: Any) -> None:
    """A key may name a model before its alias exists."""
    AllowedModel.objects.filter(pattern=instance.name).update(alias=instance, pattern="")


@receiver(pre_delete, sender=ModelAlias)
def _unlink(instance: ModelAlias, **signal: Any) -> None:
    """A key keeps a deleted alias's name. With no entry left, it could use every model."""
    instance.allowed.update(pattern=instance.name)
