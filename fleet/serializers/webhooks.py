"""Webhooks. A URL is a secret: it is stored encrypted, and shown without its path."""

import itertools
from typing import Any
from urllib.parse import urlsplit

from rest_framework import serializers
from rest_framework.validators import UniqueValidator

from fleet.clients.bus import fleet_secret
from fleet.models import Webhook, WebhookEvent
from fleet.serializers.fields import Choice, Distinct, Name, Strict
from gateway.upstream.ssrf import forbidden_as
from gateway.upstream.url import HIDDEN, normalize

MAX_WEBHOOKS = 100
MAX_URL_LENGTH = 2000

_SCHEMES = ("https://", "http://")
_NOT_A_URL = "Give one http or https URL, such as https://hooks.slack.com/services/…."


class WebhookURL(serializers.CharField):
    def to_internal_value(self, data: Any) -> str:
        """No error repeats the URL."""
        typed: str = Name(max_length=MAX_URL_LENGTH).run_validation(data)
        if not (typed.isascii() and typed.lower().startswith(_SCHEMES)) or " " in typed:
            raise serializers.ValidationError(_NOT_A_URL)
        try:
            parts = urlsplit(typed)
            if kind := forbidden_as(parts.hostname or ""):
                raise serializers.ValidationError(f"No webhook may lead to a {kind} address.")
            if "@" in parts.netloc:
                raise serializers.ValidationError("A webhook's URL holds no user or password.")
            origin = urlsplit(normalize(f"{parts.scheme}://{parts.netloc}"))
        except ValueError:
            raise serializers.ValidationError(_NOT_A_URL) from None
        return parts._replace(netloc=origin.netloc, fragment="").geturl()


class DeliverySerializer(serializers.Serializer[Any]):
    at = serializers.DateTimeField()
    event = serializers.CharField()
    delivered = serializers.BooleanField()
    detail = serializers.CharField()


class WebhookSerializer(Strict):
    id = serializers.IntegerField(read_only=True)
    name = Name(
        required=False,
        allow_blank=True,
        validators=[UniqueValidator(Webhook.objects.all(), "Another webhook has this name.")],
        help_text="By default, the URL's host name.",
    )
    url = WebhookURL(help_text=f"It is read back with {HIDDEN} for its path.")
    events = Distinct(
        child=Choice(WebhookEvent.values), max_length=64, required=False, help_text="None is all."
    )
    last_delivery = DeliverySerializer(read_only=True, allow_null=True)
    created_at = serializers.DateTimeField(read_only=True)

    def validate_url(self, url: str) -> str:
        is_stored = self.instance and url == self.instance.url
        if url.endswith(f"/{HIDDEN}") and not (is_stored or self.context.get("from_file")):
            raise serializers.ValidationError(f"Give the whole URL, with its path for {HIDDEN}.")
        return url

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if not self.instance and Webhook.objects.count() >= MAX_WEBHOOKS:
            raise serializers.ValidationError(f"A fleet has at most {MAX_WEBHOOKS} webhooks.")
        return attrs

    def find_warnings(self, saved: Webhook) -> list[str]:
        missing = "It needs its whole URL, which an export never holds. Until then it gets nothing."
        return [] if saved.encrypted_url else [missing]

    def create(self, validated_data: dict[str, Any]) -> Any:
        return self.update(Webhook(), validated_data)

    def update(self, instance: Webhook, validated_data: dict[str, Any]) -> Any:
        url = validated_data.pop("url", instance.url)
        if url not in (instance.url, whole_url(instance)):
            parts = urlsplit(url)
            instance.url, instance.last_delivery = f"{parts.scheme}://{parts.netloc}/{HIDDEN}", None
            instance.encrypted_url = "" if url == instance.url else fleet_secret().encrypt(url)
        name = validated_data.pop("name", "") or instance.name or _free_name(instance.url)
        return super().update(instance, validated_data | {"name": name})


def whole_url(webhook: Webhook) -> str:
    return webhook.encrypted_url and fleet_secret().decrypt(webhook.encrypted_url)


def _free_name(url: str) -> str:
    host, taken = (urlsplit(url).hostname or "")[:190], set(map(str, Webhook.objects.all()))
    names = itertools.chain([host], (f"{host} {number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)
