"""/endpoints: health and load as the gateways see them, and draining."""

from dataclasses import replace
from typing import Any

from django.http import Http404
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.viewsets import ViewSet

from fleet.api.base import published
from fleet.api.paging import SinglePage, single_page
from fleet.catalog.publish import changing
from fleet.endpoints.drains import start_drain
from fleet.endpoints.status import Endpoint, Presence, endpoints
from fleet.models import Drain
from fleet.serializers.fields import Strict

_ID = OpenApiParameter("id", int, OpenApiParameter.PATH)


class EndpointSerializer(Strict):
    id = serializers.IntegerField()
    url = serializers.CharField()
    configured_url = serializers.CharField()
    destination = serializers.CharField()
    engine = serializers.CharField()
    healthy = serializers.BooleanField()
    detail = serializers.CharField()
    in_flight = serializers.IntegerField()
    draining = serializers.BooleanField()
    advice = serializers.CharField()
    estimate_error = serializers.FloatField(allow_null=True)
    replica = serializers.CharField()


class DrainSerializer(Strict):
    draining = serializers.BooleanField()

    def update(self, instance: Endpoint, validated_data: dict[str, Any]) -> Endpoint:
        if validated_data["draining"]:
            start_drain(instance)
        else:
            Drain.objects.filter(url__in=[instance.url, instance.configured_url]).delete()
        return replace(instance, **validated_data)


def find_endpoint(endpoint_id: str) -> Endpoint:
    for endpoint in endpoints(Presence.now()):
        if str(endpoint.id) == endpoint_id:
            return endpoint
    raise Http404("No endpoint has this id.")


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
        serializer = DrainSerializer(find_endpoint(pk), data=request.data)
        serializer.is_valid(raise_exception=True)
        with changing():
            endpoint = serializer.save()
        return published(Response(EndpointSerializer(endpoint).data))
