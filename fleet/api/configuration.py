"""/configuration: everything at once, as `ace-fleet export` and `ace-fleet apply` use it."""

from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from fleet.api.base import published
from fleet.api.parsing import JSONObjectParser
from fleet.configuration import document
from fleet.serializers.fields import Strict


class DocumentParser(JSONObjectParser):
    max_bytes = 16 * 2**20  # the largest file, in the longer spelling of JSON


class ApplyOptions(Strict):
    dry_run = serializers.BooleanField(default=False, help_text="Only list the changes.")
    prune = serializers.BooleanField(default=False, help_text="Delete what a section leaves out.")


class ChangeSerializer(Strict):
    action = serializers.CharField()
    kind = serializers.CharField()
    name = serializers.CharField()
    before = serializers.DictField(allow_null=True)
    after = serializers.DictField(allow_null=True)


class NewKeySerializer(Strict):
    id = serializers.IntegerField()
    name = serializers.CharField()
    key = serializers.CharField(help_text="Shown only here.")


class OutcomeSerializer(Strict):
    changes = ChangeSerializer(many=True)
    new_keys = NewKeySerializer(many=True)
    unlisted = serializers.ListField(
        child=serializers.CharField(), help_text="What `prune` would delete."
    )
    warnings = serializers.ListField(child=serializers.CharField())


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
        options = ApplyOptions(data=request.query_params.dict())
        options.is_valid(raise_exception=True)
        try:
            outcome = document.apply(dict(request.data), **options.validated_data)
        except document.Mistakes as mistakes:
            return Response(mistakes.found, status=400)
        response = Response(OutcomeSerializer(outcome).data)
        return response if options.validated_data["dry_run"] else published(response)
