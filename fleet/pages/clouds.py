"""Add a cloud: a provider's API as the last resort of a model, and perhaps as its overflow."""

from typing import Any

from django.http import Http404, HttpResponse

from fleet.models import ModelAlias
from fleet.pages.backends import AddEnginePage
from fleet.pages.destinations import HEADERS
from fleet.pages.editor import announce
from fleet.pages.forms import Form, Input
from fleet.pages.listing import names
from fleet.serializers.backends import CloudSerializer
from fleet.serializers.fields import Strict
from gateway.dialects import DIALECTS, Cloud


class AddCloudPage(AddEnginePage):
    serializer = CloudSerializer
    template = "models/add_cloud.html"

    @property
    def cloud(self) -> Cloud:
        found = DIALECTS.get(self.kwargs["engine"])
        if not isinstance(found, Cloud):
            raise Http404
        return found

    def inputs(self, target: None) -> list[Input]:
        return [
            Input("destination", "Name", "What the console calls it.", required=True),
            Input(
                "endpoint",
                "Endpoint",
                "Its base URL. A query string, such as ?api-version=…, is kept.",
                placeholder=self.cloud.base_url or "https://api.example.com/v1",
                required=True,
            ),
            Input("api_key", "API key", "Stored encrypted.", "secret"),
            Input(
                "model_alias",
                "Model Alias",
                "What clients send as the model. If it has routes, the cloud comes after them.",
                required=True,
                suggestions=names(ModelAlias),
            ),
            Input(
                "upstream_model",
                "Upstream model",
                "The provider's name for the model; at Azure, your deployment's name.",
                required=True,
            ),
            Input(
                "overflow_after_seconds",
                "Overflow after",
                "Seconds in the queue. Left blank, the cloud serves only when the others fail.",
                "number",
            ),
            HEADERS,
        ]

    def context(self, target: None) -> dict[str, Any]:
        return {"cloud": self.cloud}

    def payload(self, target: None, form: Form) -> dict[str, object]:
        return super().payload(target, form) | {"engine": self.cloud.name}

    def saved(self, target: None, serializer: Strict) -> HttpResponse:
        rule: Any = serializer.instance
        if not rule.model_alias.rules.filter(priority__lt=rule.priority).exists():
            return super().saved(target, serializer)
        announce(self.request, f"{rule.destination} is now a fallback of {rule.model_alias}.")
        return self.added(rule)
