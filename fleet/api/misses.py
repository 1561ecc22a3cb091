"""/miss_causes: why a key, or the fleet, misses, ranked by the tokens lost."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework.generics import GenericAPIView
from rest_framework.request import Request
from rest_framework.response import Response

from fleet.api.paging import single_page
from fleet.misses.causes import ranked
from fleet.serializers.misses import CauseQuery, MissCauseSerializer


class CausesView(GenericAPIView[Any]):
    @extend_schema(parameters=[CauseQuery], responses=MissCauseSerializer(many=True))
    def get(self, request: Request) -> Response:
        query = CauseQuery(data=request.query_params)
        query.is_valid(raise_exception=True)
        return single_page(MissCauseSerializer(ranked(**query.validated_data), many=True).data)
