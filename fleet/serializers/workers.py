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


class DeviceSerializer(Strict):
    name = serializers.CharField()
    product = serializers.CharField()
    uuid = serializers.CharField()
    mig = serializers.BooleanField(help_text="It is a MIG slice of a card.")
    unified_memory = serializers.BooleanField(help_text="Its memory is the machine's.")
    capability = serializers.ListField(child=serializers.IntegerField(), allow_null=True)
    total_bytes = serializers.IntegerField()
    free_bytes = serializers.IntegerField()
    other_bytes = serializers.IntegerField(help_text="Held by programs other than its engines.")
    load = serializers.FloatField(allow_null=True, help_text="0 to 1.")
    problem = serializers.CharField()


class DriverSerializer(Strict):
    version = serializers.CharField()
    cuda = serializers.ListField(child=serializers.IntegerField())


class WorkerSerializer(Strict):
    name = serializers.CharField()
    host = serializers.CharField()
    devices = serializers.ListField(child=serializers.CharField())
    device_details = DeviceSerializer(many=True)
    driver = DriverSerializer(allow_null=True)
    gpu_problem = serializers.CharField()
    cores = serializers.IntegerField()
    memory_bytes = serializers.IntegerField()
    runtimes = serializers.ListField(child=serializers.CharField())
    engines = HostedEngineSerializer(many=True)
