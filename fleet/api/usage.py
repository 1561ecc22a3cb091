"""/usage: the overview's figures, and the settings that price them."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework.pagination import LimitOffsetPagination
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from fleet.access.roles import open_to_members
from fleet.access.visibility import visible_to
from fleet.api.base import published
from fleet.catalog.publish import config_transaction
from fleet.models import UsageSettings
from fleet.serializers.fields import validated
from fleet.serializers.usage import (
    BreakdownPageQuery,
    BreakdownQuery,
    ScopeQuery,
    UsageMemberSerializer,
    UsageSerializer,
    UsageSettingsSerializer,
)


@open_to_members
class UsageView(APIView):
    @extend_schema(parameters=[ScopeQuery], responses=UsageSerializer)
    def get(self, request: Request) -> Response:
        """Totals and a series, for the fleet or one alias, endpoint, tenant, key or end user."""
        query = validated(ScopeQuery(data=request.query_params))
        report, scope = query.report(visible_to(request.user)), query.scope()
        return Response(UsageSerializer(report.history(scope)).data)


class MemberPages(LimitOffsetPagination):
    default_limit = 100
    max_limit = 1000


@open_to_members
class BreakdownView(APIView):
    pagination_class = MemberPages

    @extend_schema(parameters=[BreakdownQuery], responses=UsageMemberSerializer(many=True))
    def get(self, request: Request) -> Response:
        """Every member of a dimension that had requests, most prompt tokens first."""
        query = validated(BreakdownPageQuery(data=request.query_params))
        report, pages = query.report(visible_to(request.user)), MemberPages()
        dimension = query.dimension(report.visible)
        ranking: Any = report.ranking(dimension)
        members = report.members(dimension, pages.paginate_queryset(ranking, request) or [])
        return pages.get_paginated_response(UsageMemberSerializer(members, many=True).data)


class UsageSettingsView(APIView):
    serializer_class = UsageSettingsSerializer

    def get(self, request: Request) -> Response:
        return Response(UsageSettingsSerializer(UsageSettings.current()).data)

    def patch(self, request: Request) -> Response:
        with config_transaction():
            change = validated(UsageSettingsSerializer(UsageSettings.locked(), request.data))
            change.save()
        response = Response(change.data)
        return published(response) if "hash_end_users" in change.validated_data else response
