"""/cache/pins: prefixes that are prefilled on an alias's engines, and kept there."""

from typing import Any

from drf_spectacular.utils import OpenApiResponse, extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from fleet.api.base import ConfigurationViewSet, published, with_warnings
from fleet.catalog.publish import config_transaction
from fleet.pins.copies import PINS
from fleet.serializers.pins import PinSerializer


class PinViewSet(ConfigurationViewSet):
    """Prefixes that an alias's engines keep for one tenant, prefilled again after a restart."""

    queryset = PINS.prefetch_related("copies")
    serializer_class = PinSerializer

    @extend_schema(
        responses={
            201: PinSerializer,
            409: OpenApiResponse(dict, "An engine has no room for it. The detail has the numbers."),
        }
    )
    def create(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        """Answers once every engine that is up holds the prefix, or after 50 s as `warming`."""
        serializer = PinSerializer(data=request.data)
        with config_transaction():
            serializer.is_valid(raise_exception=True)
            serializer.save()
        serializer.confirm()
        return published(Response(with_warnings(serializer), status=201))
