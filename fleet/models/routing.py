"""The names that clients ask for, and the rules that send each one to a destination."""

from django.db import models

from fleet.models.destinations import Destination
from fleet.models.keys import DevKey
from fleet.models.tenants import Tenant


class ModelAlias(models.Model):
    name = models.CharField(max_length=200, unique=True)
    input_price = models.FloatField(null=True, blank=True)  # each is for a million tokens
    cached_price = models.FloatField(null=True, blank=True)  # null: the input price
    output_price = models.FloatField(null=True, blank=True)
    made_by_up = models.BooleanField(default=False)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.name

    @property
    def has_prices(self) -> bool:
        return (self.input_price, self.cached_price, self.output_price) != (None, None, None)

    @classmethod
    def priced(cls) -> models.QuerySet["ModelAlias"]:
        return cls.objects.exclude(input_price=None, cached_price=None, output_price=None)


class RoutingRule(models.Model):
    model_alias = models.ForeignKey(ModelAlias, models.PROTECT, related_name="rules")
    destination = models.ForeignKey(Destination, models.PROTECT, related_name="rules")
    upstream_model = models.CharField(max_length=500, blank=True, default="")
    weight = models.PositiveIntegerField(default=1)
    priority = models.IntegerField(default=0)
    overflow_after_seconds = models.FloatField(null=True, blank=True)  # null: never
    tenant = models.ForeignKey(Tenant, models.PROTECT, related_name="rules", null=True, blank=True)
    dev_key = models.ForeignKey(DevKey, models.PROTECT, related_name="rules", null=True, blank=True)
    made_by_up = models.BooleanField(default=False)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return f"routing rule {self.pk} ({self.model_alias} → {self.destination})"
