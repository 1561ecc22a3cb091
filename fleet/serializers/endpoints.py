"""An endpoint's status, and draining it."""

from dataclasses import replace
from typing import Any

from rest_framework import serializers

from fleet.endpoints.drains import start_drain
from fleet.endpoints.status import Endpoint
from fleet.models import Drain
from fleet.serializers.fields import Strict


class EndpointSerializer(Strict):
    id = serializers.IntegerField()
    url = serializers.CharField()
    configured_url = serializers.CharField()
    destination = serializers.CharField()
    engine = serializers.CharField()
    state = serializers.CharField(help_text="`healthy`, or else why it is not serving.")
    serving = serializers.BooleanField(help_text="Whether a routed request would be served.")
    healthy = serializers.BooleanField(help_text="Whether it would serve, were it not drained.")
    detail = serializers.CharField()
    in_flight = serializers.IntegerField()
    queued = serializers.IntegerField()
    draining = serializers.BooleanField()
    advice = serializers.CharField()
    estimate_error = serializers.FloatField(allow_null=True)
    replica = serializers.CharField()


class DrainSerializer(Strict):
    draining = serializers.BooleanField(required=False)

    def update(self, instance: Endpoint, validated_data: dict[str, Any]) -> Endpoint:
        if "draining" not in validated_data:
            return instance
        if validated_data["draining"]:
            start_drain(instance)
        else:
            Drain.objects.filter(url__in=[instance.url, instance.configured_url]).delete()
        return replace(instance, **validated_data)
