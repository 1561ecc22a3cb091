"""/requests and /miss_causes: the request log, and why its requests missed the cache."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework.generics import GenericAPIView
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param
from rest_framework.viewsets import ReadOnlyModelViewSet

from fleet.api.paging import OldestFirst, single_page
from fleet.misses.causes import ranked
from fleet.models import RequestRecord
from fleet.serializers.fields import validated
from fleet.serializers.requests import (
    CauseQuery,
    LogQuery,
    MissCauseSerializer,
    RequestDetailSerializer,
    RequestSerializer,
)


class RequestViewSet(ReadOnlyModelViewSet[RequestRecord]):
    queryset = RequestRecord.objects.all()
    serializer_class = RequestDetailSerializer
    lookup_field = "request_id"
    lookup_value_regex = r"[^/\x00]+"

    @extend_schema(parameters=[LogQuery], responses=RequestSerializer(many=True))
    def list(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        query = validated(LogQuery(data=request.query_params))
        page, here = query.read(OldestFirst.page_size), request.build_absolute_uri()
        onward = page.next and replace_query_param(here, "cursor", str(page.next))
        results = RequestSerializer(page.records, many=True).data
        return Response({"next": onward, "previous": None, "results": results})


class CausesView(GenericAPIView[Any]):
    @extend_schema(parameters=[CauseQuery], responses=MissCauseSerializer(many=True))
    def get(self, request: Request) -> Response:
        query = validated(CauseQuery(data=request.query_params))
        return single_page(MissCauseSerializer(ranked(**query.validated_data), many=True).data)
