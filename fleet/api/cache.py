"""/cache/tree, /cache/requests and /cache/flush: what each endpoint holds, and emptying it."""

from typing import Any

from django.http import HttpResponse
from drf_spectacular.utils import extend_schema
from rest_framework.generics import GenericAPIView
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from fleet.api.paging import single_page
from fleet.live.tree_mirrors import tree_mirrors
from fleet.serializers.cache import FlushSerializer, NodeQuery, TreesSerializer
from fleet.serializers.fields import validated
from fleet.serializers.requests import RequestSerializer


class TreeView(APIView):
    @extend_schema(responses=TreesSerializer)
    def get(self, request: Request) -> HttpResponse:
        return HttpResponse(tree_mirrors.as_json(), content_type="application/json")


class NodeRequestsView(GenericAPIView[Any]):
    @extend_schema(parameters=[NodeQuery], responses=RequestSerializer(many=True))
    def get(self, request: Request) -> Response:
        query = validated(NodeQuery(data=request.query_params))
        return single_page(RequestSerializer(query.records(), many=True).data)


class FlushView(APIView):
    @extend_schema(request=FlushSerializer, responses=FlushSerializer)
    def post(self, request: Request) -> Response:
        serializer = validated(FlushSerializer(data=request.data))
        flush = serializer.flush()
        return Response({"destination": flush.destination, "tenant": flush.tenant})
