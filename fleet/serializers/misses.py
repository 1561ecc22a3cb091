"""The ranked causes of cache misses."""

from typing import Any

from rest_framework import serializers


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
