"""Workers and their engines, as heartbeats describe them."""

from rest_framework import serializers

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
