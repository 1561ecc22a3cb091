"""The base view set for configuration: it validates, stores and publishes before replying."""

from typing import Any

from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.viewsets import ModelViewSet

from fleet.catalog.publish import NOT_IN_FORCE, config_transaction, publish
from fleet.catalog.removal import remove


def published(response: Response) -> Response:
    """Publishes the catalog. If Redis is down, adds a warning to the response."""
    if not publish():
        response.data = {**(response.data or {}), "in_force": False, "warning": NOT_IN_FORCE}
        if response.status_code == 204:
            response.status_code = 202
    return response


class ConfigurationViewSet(ModelViewSet[Any]):
    http_method_names = ("get", "head", "post", "patch", "delete")
    lookup_value_regex = r"\d{1,18}"
    in_catalog = True  # False: changes need no publish, and apply even without Redis

    def create(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        with config_transaction():
            response = super().create(request, *args, **kwargs)
        return self._published(response)

    def update(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        with config_transaction():
            response = super().update(request, *args, **kwargs)
        return self._published(response)

    def destroy(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        with config_transaction():
            remove(self.get_object())
        return self._published(Response(status=204))

    def _published(self, response: Response) -> Response:
        return published(response) if self.in_catalog else response
