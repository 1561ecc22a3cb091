"""/workers: the machines that can host engines, as their heartbeats describe them."""

from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.viewsets import ViewSet

from bus.topics import WORKERS
from fleet.api.paging import SinglePage, single_page
from fleet.clients.bus import on_bus
from fleet.serializers.workers import (
    WorkerSerializer,
)


class WorkerViewSet(ViewSet):
    pagination_class = SinglePage

    @extend_schema(responses=WorkerSerializer(many=True))
    def list(self, request: Request) -> Response:
        workers = on_bus(lambda link: link.present(WORKERS))
        return single_page(WorkerSerializer(workers, many=True).data)
