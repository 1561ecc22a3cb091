"""/destinations/test and /routing_rules/preview: two checks that store nothing."""

from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from fleet.serializers.checks import (
    ConnectionTestSerializer,
    FindingSerializer,
    PreviewQuerySerializer,
    PreviewSerializer,
)
from fleet.serializers.fields import validated


class ConnectionTestView(APIView):
    @extend_schema(request=ConnectionTestSerializer, responses=FindingSerializer)
    def post(self, request: Request) -> Response:
        """Finds an endpoint's engine, models and missing flags. Nothing is stored."""
        test = validated(ConnectionTestSerializer(data=request.data))
        return Response(FindingSerializer(test.run()).data)


class PreviewView(APIView):
    @extend_schema(parameters=[PreviewQuerySerializer], responses=PreviewSerializer)
    def get(self, request: Request) -> Response:
        """Where this key's request for this model would go, fallbacks included."""
        query = validated(PreviewQuerySerializer(data=request.query_params))
        return Response(PreviewSerializer(query.run()).data)
