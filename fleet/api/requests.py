"""/requests and /miss_causes: the request log, and why its requests missed the cache."""

from typing import Any

from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework.generics import GenericAPIView
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param
from rest_framework.viewsets import ReadOnlyModelViewSet

from fleet.access.roles import open_to_members
from fleet.access.visibility import visible_to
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


@open_to_members
class RequestViewSet(ReadOnlyModelViewSet[RequestRecord]):
    queryset = RequestRecord.objects.all()
    serializer_class = RequestDetailSerializer
    lookup_field = "request_id"
    lookup_value_regex = r"[^/\x00]+"

    def get_queryset(self) -> QuerySet[RequestRecord]:
        return visible_to(self.request.user).rows(RequestRecord.objects.all())

    @extend_schema(parameters=[LogQuery], responses=RequestSerializer(many=True))
    def list(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        query = validated(LogQuery(data=request.query_params))
        page = query.read(OldestFirst.page_size, visible_to(request.user))
        here = request.build_absolute_uri()
        onward = page.next and replace_query_param(here, "cursor", str(page.next))
        results = RequestSerializer(page.records, many=True).data
        return Response({"next": onward, "previous": None, "results": results})


@open_to_members
class CausesView(GenericAPIView[Any]):
    @extend_schema(parameters=[CauseQuery], responses=MissCauseSerializer(many=True))
    def get(self, request: Request) -> Response:
        query = validated(CauseQuery(data=request.query_params))
        causes = ranked(**query.validated_data, visible=visible_to(request.user))
        return single_page(MissCauseSerializer(causes, many=True).data)
