"""/miss_causes: why a key, or the fleet, misses, ranked by the tokens lost."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.generics import GenericAPIView
from rest_framework.request import Request
from rest_framework.response import Response

from fleet.api.paging import single_page
from fleet.misses.causes import ranked


class CauseQuery(serializers.Serializer[Any]):
    dev_key = serializers.IntegerField(required=False, min_value=0, max_value=2**62)
    since = serializers.DateTimeField(required=False, help_text="By default, seven days ago.")


class MissClientSerializer(serializers.Serializer[Any]):
    user_agent = serializers.CharField()
    requests = serializers.IntegerField()
    lost_tokens = serializers.IntegerField()


class MissCauseSerializer(serializers.Serializer[Any]):
    cause = serializers.CharField()
    miss_reason = serializers.CharField()
    title = serializers.CharField()
    advice = serializers.CharField()
    requests = serializers.IntegerField()
    lost_tokens = serializers.IntegerField()
    clients = MissClientSerializer(many=True)


class CausesView(GenericAPIView[Any]):
    @extend_schema(parameters=[CauseQuery], responses=MissCauseSerializer(many=True))
    def get(self, request: Request) -> Response:
        query = CauseQuery(data=request.query_params)
        query.is_valid(raise_exception=True)
        return single_page(MissCauseSerializer(ranked(**query.validated_data), many=True).data)
