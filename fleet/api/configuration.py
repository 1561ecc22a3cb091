"""/configuration: everything at once, as `ace-fleet export` and `ace-fleet apply` use it."""

from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from fleet.api.base import published
from fleet.api.parsing import JSONObjectParser
from fleet.configuration import document
from fleet.serializers.configuration import (
    ApplyOptions,
    OutcomeSerializer,
)
from fleet.serializers.fields import validated


class DocumentParser(JSONObjectParser):
    max_bytes = 16 * 2**20  # the largest YAML file still fits as JSON


class ConfigurationView(APIView):
    parser_classes = (DocumentParser,)

    @extend_schema(responses=OpenApiTypes.OBJECT)
    def get(self, request: Request) -> Response:
        """The whole configuration, without its secrets."""
        return Response(document.export())

    @extend_schema(
        parameters=[ApplyOptions], request=OpenApiTypes.OBJECT, responses=OutcomeSerializer
    )
    def post(self, request: Request) -> Response:
        """Makes the configuration match a document shaped like the one GET gives, or refuses."""
        options = validated(ApplyOptions(data=request.query_params.dict()))
        try:
            outcome = document.apply(dict(request.data), **options.validated_data)
        except document.DocumentErrors as errors:
            return Response(errors.found, status=400)
        response = Response(OutcomeSerializer(outcome).data)
        return response if options.validated_data["dry_run"] else published(response)
