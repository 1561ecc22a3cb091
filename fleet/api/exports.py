"""/exports: usage as CSV, and recent traffic as a trace."""

from collections.abc import Iterator

from django.http import HttpResponse, StreamingHttpResponse
from django.utils.http import content_disposition_header
from drf_spectacular.utils import extend_schema
from rest_framework.exceptions import NotFound
from rest_framework.request import Request
from rest_framework.views import APIView

from fleet.access.roles import open_to_members
from fleet.access.visibility import visible_to
from fleet.planner.recording import as_trace
from fleet.serializers.fields import validated
from fleet.serializers.plans import NO_TRAFFIC, TraceQuery
from fleet.serializers.usage import BreakdownQuery, ScopeQuery
from fleet.usage.exports import Row, as_csv, request_rows, usage_rows


@open_to_members
class UsageExport(APIView):
    @extend_schema(parameters=[BreakdownQuery], responses={(200, "text/csv"): str})
    def get(self, request: Request) -> StreamingHttpResponse:
        """A row for each alias, endpoint, tenant, key or end user, and each step of the window."""
        query = validated(BreakdownQuery(data=request.query_params))
        report = query.report(visible_to(request.user))
        return _download("usage.csv", usage_rows(report, query.dimension(report.visible)))


@open_to_members
class RequestsExport(APIView):
    @extend_schema(parameters=[ScopeQuery], responses={(200, "text/csv"): str})
    def get(self, request: Request) -> StreamingHttpResponse:
        """A row for each request of the window."""
        query = validated(ScopeQuery(data=request.query_params))
        report = query.report(visible_to(request.user))
        return _download("requests.csv", request_rows(report, query.scope()))


class TraceExport(APIView):
    @extend_schema(parameters=[TraceQuery], responses={(200, "application/jsonl"): str})
    def get(self, request: Request) -> HttpResponse:
        """Recent traffic as a Mooncake trace, which `ace-fleet simulate` reads."""
        query = validated(TraceQuery(data=request.query_params))
        recent = query.traffic()
        if not recent:
            raise NotFound(NO_TRAFFIC)
        trace = as_trace(recent, query.validated_data["block_tokens"])
        return HttpResponse(trace, "application/jsonl", headers=_saved_as("trace.jsonl"))


def _download(name: str, rows: Iterator[list[Row]]) -> StreamingHttpResponse:
    return StreamingHttpResponse(as_csv(rows), "text/csv; charset=utf-8", headers=_saved_as(name))


def _saved_as(name: str) -> dict[str, str | None]:
    return {"Content-Disposition": content_disposition_header(True, name)}
