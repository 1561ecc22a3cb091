"""The options and result of applying a configuration document."""

from rest_framework import serializers

from fleet.serializers.fields import Strict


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
