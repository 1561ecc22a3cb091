"""/plans: hit rate against cache size and engine count, for recent traffic or an uploaded trace."""

from collections.abc import Iterable

from rest_framework import mixins
from rest_framework.parsers import BaseParser, MultiPartParser
from rest_framework.request import Request
from rest_framework.viewsets import ReadOnlyModelViewSet

from fleet.api.parsing import AlwaysJSON, JSONObjectParser
from fleet.models import Plan
from fleet.serializers.plans import (
    PlanSerializer,
    discard,
)


class JSONOrUpload(AlwaysJSON):
    def select_parser(self, request: Request, parsers: Iterable[BaseParser]) -> BaseParser:
        as_json, as_upload = parsers
        return as_upload if request.content_type.startswith("multipart/") else as_json


class PlanViewSet(mixins.CreateModelMixin, mixins.DestroyModelMixin, ReadOnlyModelViewSet[Plan]):
    queryset = Plan.objects.defer("trace")
    serializer_class = PlanSerializer
    parser_classes = (JSONObjectParser, MultiPartParser)
    content_negotiation_class = JSONOrUpload
    lookup_value_regex = r"\d{1,18}"

    def perform_destroy(self, instance: Plan) -> None:
        discard(instance)
