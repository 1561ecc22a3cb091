"""The base view set for configuration: it validates, stores and publishes before replying."""

from typing import Any

from django.db.models import Q
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.viewsets import ModelViewSet

from fleet.catalog.publish import NOT_IN_FORCE, config_transaction, publish
from fleet.catalog.removal import remove
from fleet.models.keys import EVERY_KEY
from fleet.serializers.fields import validated


def published(response: Response) -> Response:
    """Publishes the catalog. If Redis is down, adds a warning to the response."""
    if not publish():
        response.data = {**(response.data or {}), "in_force": False, "warning": NOT_IN_FORCE}
        if response.status_code == 204:
            response.status_code = 202
    return response


def with_warnings(serializer: Any) -> dict[str, Any]:
    """The object that a `Strict` serializer has saved, with its `warnings` if it has any."""
    warnings = serializer.find_warnings(serializer.instance)
    return {**serializer.data, **({"warnings": warnings} if warnings else {})}


class ConfigurationViewSet(ModelViewSet[Any]):
    http_method_names = ("get", "head", "post", "patch", "delete")
    lookup_value_regex = r"\d{1,18}"
    in_catalog = True  # False: changes need no publish, and apply even without Redis

    def keys_touched(self) -> Q:
        return EVERY_KEY

    def create(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        with config_transaction(self.keys_touched()):
            serializer = validated(self.get_serializer(data=request.data))
            serializer.save()
        return self._published(Response(with_warnings(serializer), status=201))

    def update(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        with config_transaction(self.keys_touched()):
            serializer = self.get_serializer(self.get_object(), data=request.data, partial=True)
            validated(serializer).save()
        return self._published(Response(with_warnings(serializer)))

    def destroy(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        with config_transaction(self.keys_touched()):
            remove(self.get_object())
        return self._published(Response(status=204))

    def _published(self, response: Response) -> Response:
        return published(response) if self.in_catalog else response
