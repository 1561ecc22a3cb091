"""/endpoints: health and load as the gateways see them, and draining."""

from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.viewsets import ViewSet

from fleet.api.base import published
from fleet.api.paging import SinglePage, single_page
from fleet.catalog.publish import config_transaction
from fleet.endpoints.status import Presence, endpoints, find_endpoint
from fleet.serializers.endpoints import DrainSerializer, EndpointSerializer
from fleet.serializers.fields import validated

_ID = OpenApiParameter("id", int, OpenApiParameter.PATH)


class EndpointViewSet(ViewSet):
    serializer_class = EndpointSerializer
    pagination_class = SinglePage

    def list(self, request: Request) -> Response:
        return single_page(EndpointSerializer(endpoints(Presence.now()), many=True).data)

    @extend_schema(parameters=[_ID])
    def retrieve(self, request: Request, pk: str) -> Response:
        return Response(EndpointSerializer(find_endpoint(pk)).data)

    @extend_schema(parameters=[_ID], request=DrainSerializer)
    def partial_update(self, request: Request, pk: str) -> Response:
        serializer = validated(DrainSerializer(find_endpoint(pk), data=request.data))
        with config_transaction():
            endpoint = serializer.save()
        return published(Response(EndpointSerializer(endpoint).data))
