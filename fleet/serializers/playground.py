"""A playground chat turn, and a run of sample traffic."""

import time
from collections.abc import Iterable
from math import inf
from typing import Any

from rest_framework import serializers

from bus.catalog import DevKey, Skills
from fleet import models
from fleet.catalog.publish import build_catalog, catalog_key
from fleet.serializers.fields import DevKeyId, Name, Strict
from gateway.request import MAX_MODEL_LENGTH
from gateway.routing.rules import RoutingTable

MAX_MESSAGES = 500


def _unexpired(key: models.DevKey) -> None:
    if key.expired:
        raise serializers.ValidationError("This key has expired.")


class MessageSerializer(Strict):
    role = serializers.ChoiceField(["system", "user", "assistant"])
    content = serializers.CharField(allow_blank=True, trim_whitespace=False)


class TurnSerializer(Strict):
    dev_key = DevKeyId(validators=[_unexpired])
    model = Name(max_length=MAX_MODEL_LENGTH)
    messages = serializers.ListSerializer[Any](
        child=MessageSerializer(), allow_empty=False, max_length=MAX_MESSAGES
    )
    max_tokens = serializers.IntegerField(min_value=1, max_value=32_768, default=128)
    cache = serializers.BooleanField(default=True, help_text="False turns both skills off.")


class SamplesSerializer(Strict):
    dev_key = DevKeyId(required=False, validators=[_unexpired])
    model = Name(max_length=MAX_MODEL_LENGTH, required=False)

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        """By default, picks a key with both skills and no limit, and that key's first alias."""
        published = build_catalog()
        usable = [key for key in published.keys if (key.expires_at or inf) > time.time()]
        chosen = [catalog_key(attrs["dev_key"])] if "dev_key" in attrs else usable
        if not chosen:
            raise serializers.ValidationError({"dev_key": "Create a dev key first."})
        routing_table = RoutingTable(published)
        for key in _best_first(chosen):
            aliases = (
                alias.replace("*", "sample")
                for alias, rules in routing_table.aliases(key).items()
                if routing_table.task_of(rules) == "generate"
            )
            if model := attrs.get("model") or next(aliases, None):
                return {"key": key, "model": model}
        problem = "No chat model is routed for this key. Add a backend, or deploy a model."
        raise serializers.ValidationError({"model": problem})


def _best_first(keys: Iterable[DevKey]) -> list[DevKey]:
    def drawbacks(key: DevKey) -> tuple[bool, ...]:
        return key.skills != Skills(), bool(key.rpm or key.tpm)

    return sorted(keys, key=drawbacks)


class SampleProgressSerializer(Strict):
    state = serializers.CharField(help_text="idle, running, done or failed")
    detail = serializers.CharField()
    model = serializers.CharField()
    sent = serializers.IntegerField()
    total = serializers.IntegerField()
    prompt_tokens = serializers.IntegerField()
    cached_tokens = serializers.IntegerField()
