"""/workers: the machines that can host engines, as their heartbeats describe them."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.viewsets import ViewSet

from bus.topics import WORKERS
from fleet.api.paging import SinglePage, single_page
from fleet.clients.bus import on_bus
from fleet.serializers.fields import Strict


class EngineStatusSerializer(Strict):
    state = serializers.CharField()
    detail = serializers.CharField()
    progress = serializers.FloatField(allow_null=True)
    url = serializers.CharField()
    grpc_url = serializers.CharField()
    capacity_tokens = serializers.IntegerField(help_text="0 where the engine does not say.")
    max_model_len = serializers.IntegerField(help_text="0 where the engine does not say.")


class HostedEngineSerializer(Strict):
    name = serializers.CharField()
    deployment = serializers.CharField()
    model = serializers.CharField()
    runtime = serializers.CharField()
    device = serializers.CharField()
    threads = serializers.IntegerField()
    status = EngineStatusSerializer()


class WorkerSerializer(Strict):
    name = serializers.CharField()
    host = serializers.CharField()
    devices = serializers.ListField(child=serializers.CharField())
    cores = serializers.IntegerField()
    memory_bytes = serializers.IntegerField()
    runtimes = serializers.ListField(child=serializers.CharField())
    engines = HostedEngineSerializer(many=True)


class WorkerViewSet(ViewSet):
    pagination_class = SinglePage

    @extend_schema(responses=WorkerSerializer(many=True))
    def list(self, request: Request) -> Response:
        workers = on_bus(lambda link: link.present(WORKERS))
        return single_page(WorkerSerializer(workers, many=True).data)
