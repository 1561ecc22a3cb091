"""Deployments, their replicas and their logs."""

import copy
from contextlib import suppress
from functools import cached_property
from typing import Any, get_args

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from bus.catalog import Role
from bus.presence import EngineState
from bus.runtimes import ACE, AUTO, MODEL_SOURCE, RUNTIMES, build_name, build_title
from bus.secret import SecretError
from fleet.clients.bus import fleet_secret
from fleet.deployments.options import non_default, option_problems
from fleet.deployments.placement import place
from fleet.endpoints.drains import delete_stale_drains
from fleet.endpoints.status import REPLICA_STATES, Presence, overall_state, replicas
from fleet.models import Deployment, Destination
from fleet.serializers.fields import Choice, Name, Strict
from fleet.serializers.option_fields import NOT_A_SOURCE, model_name
from fleet.serializers.options import OptionsSerializer, too_few_tokens
from fleet.serializers.warnings import did_you_mean

MAX_REPLICAS = 256
MAX_IDLE_SECONDS = 30 * 86_400

_SMALLEST_KV_TOKENS = 16  # one page


class IdleSeconds(serializers.IntegerField):
    def __init__(self) -> None:
        problem = f"Give whole seconds from 1 to {MAX_IDLE_SECONDS:,}, or none to keep it awake."
        super().__init__(
            min_value=1,
            max_value=MAX_IDLE_SECONDS,
            allow_null=True,
            required=False,
            help_text="After this long with no request, its engines sleep. Null: they never do.",
            error_messages=dict.fromkeys(("invalid", "min_value", "max_value"), problem),
        )


class ReplicaSerializer(Strict):
    name = serializers.CharField()
    worker = serializers.CharField()
    device = serializers.CharField()
    role = serializers.ChoiceField(get_args(Role))
    state = serializers.CharField(help_text=", ".join(("pending", *get_args(EngineState))))
    detail = serializers.CharField()
    progress = serializers.FloatField(allow_null=True)
    url = serializers.CharField()


class CheckSerializer(Strict):
    """The figures are estimates for one replica. They are null if the model could not be read."""

    fits = serializers.BooleanField()
    runtime = serializers.CharField(allow_null=True)
    options = OptionsSerializer(help_text="Those given, and those chosen.")
    weight_bytes = serializers.IntegerField(allow_null=True)
    kv_tokens = serializers.IntegerField(allow_null=True)
    max_model_len = serializers.IntegerField(allow_null=True)
    warm_conversations = serializers.IntegerField(
        allow_null=True, help_text="Of 32,000 tokens each, or of the window if that is shorter."
    )
    needed_bytes = serializers.IntegerField(allow_null=True, help_text="Of each of its devices.")
    worker = serializers.CharField(allow_null=True, help_text="For which the figures hold.")
    detail = serializers.CharField()
    notes = serializers.ListField(child=serializers.CharField())


class DeploymentSerializer(Strict):
    id = serializers.IntegerField(read_only=True)
    name = Name()
    model = Name(max_length=1000)
    replicas = serializers.IntegerField(min_value=0, max_value=MAX_REPLICAS, required=False)
    runtime = Choice([*RUNTIMES, AUTO])
    worker = Name(required=False, allow_blank=True, allow_null=True)
    idle_seconds = IdleSeconds()
    options = OptionsSerializer(required=False)
    env_names = serializers.ListField(child=serializers.CharField(), read_only=True)
    check = serializers.SerializerMethodField()
    status = serializers.SerializerMethodField()
    engines = serializers.SerializerMethodField()
    created_at = serializers.DateTimeField(read_only=True)

    @cached_property
    def presence(self) -> Presence:
        return Presence.now()

    @extend_schema_field(CheckSerializer(allow_null=True))
    def get_check(self, deployment: Deployment) -> Any:
        return CheckSerializer(deployment.resolved).data if deployment.resolved else None

    @extend_schema_field({"type": "string", "enum": sorted({*REPLICA_STATES, "stopped"})})
    def get_status(self, deployment: Deployment) -> str:
        return overall_state(replicas(deployment, self.presence))

    @extend_schema_field(ReplicaSerializer(many=True))
    def get_engines(self, deployment: Deployment) -> Any:
        return ReplicaSerializer(replicas(deployment, self.presence), many=True).data

    def validate_name(self, name: str) -> str:
        if self.instance and name != self.instance.name:
            raise serializers.ValidationError("A deployment keeps its name. Create another.")
        if not self.instance and Destination.objects.filter(name=name).exists():
            raise serializers.ValidationError("A destination or deployment has this name.")
        return name

    def validate_model(self, model: str) -> str:
        return model_name(model)

    def validate_worker(self, worker: str | None) -> str:
        return worker or ""

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        before = self.instance or Deployment()
        if "env" in attrs.get("options", {}):
            attrs |= self._stored_env(attrs["options"].pop("env") or {}, before.encrypted_env)
        runtime, model, count, options = (
            attrs.get(name, getattr(before, name))
            for name in ("runtime", "model", "replicas", "options")
        )
        if runtime != ACE and not MODEL_SOURCE.fullmatch(model):
            raise serializers.ValidationError({"model": NOT_A_SOURCE})
        if problems := option_problems(runtime, non_default(options, runtime)):
            errors = {name: [problem] for name, problem in problems.items()}
            raise serializers.ValidationError({"options": errors})
        self._check_kv_tokens(options.get("kv_tokens"), before.options.get("kv_tokens"))
        prefilling = options.get("prefill_replicas") or 0
        if 0 < count <= prefilling:
            problem = (
                f"With `prefill_replicas` at {prefilling}, none of {count} would be left to "
                f"decode. Lower it, or run at least {prefilling + 1} replicas."
            )
            in_options = {"options": {"prefill_replicas": [problem]}}
            raise serializers.ValidationError(
                in_options if "options" in attrs else {"replicas": problem}
            )
        return attrs

    def _stored_env(self, variables: dict[str, str], encrypted_before: str) -> dict[str, Any]:
        """The same variables keep their ciphertext, since a new one would restart the engines."""
        secret = fleet_secret()
        with suppress(SecretError):
            stored = secret.decrypt_mapping(encrypted_before)
            if self.context.get("from_file"):  # `envsubst` leaves an unset variable blank
                variables = {name: text or stored.get(name, "") for name, text in variables.items()}
            if variables == stored:
                return {}
        return {"encrypted_env": secret.encrypt_mapping(variables), "env_names": sorted(variables)}

    def _check_kv_tokens(self, tokens: int | None, stored: int | None) -> None:
        """A size that is stored, or that an export holds, gets only a warning."""
        is_new = tokens != stored and not self.context.get("from_file")
        if is_new and tokens and tokens < _SMALLEST_KV_TOKENS:
            problem = (
                f"No engine starts with fewer than {_SMALLEST_KV_TOKENS} tokens. "
                f"For {tokens},000, write {tokens}k."
            )
            raise serializers.ValidationError({"options": {"kv_tokens": [problem]}})

    def find_warnings(self, saved: Deployment) -> list[str]:
        found = too_few_tokens(self.validated_data.get("options", {}))
        live = {worker.name: worker for worker in self.presence.workers}
        if saved.has_extras and live and not any(w.allows_extra_args for w in live.values()):
            found.append(
                "No live worker was started with --allow-extra-args, so no replica starts."
            )
        if not saved.worker or not self.validated_data.keys() & {"worker", "runtime"}:
            return found
        name = build_name(saved.runtime, saved.options.get("build"))
        if saved.worker not in live:
            problem = f"No live worker is named “{saved.worker}”, so its replicas will wait."
            found.append(problem + did_you_mean(saved.worker, live))
        elif saved.runtime != AUTO and name not in live[saved.worker].runtimes:
            title = build_title(name)
            found.append(f"The worker “{saved.worker}” cannot run {title}, so no replica starts.")
        return found

    def create(self, validated_data: dict[str, Any]) -> Deployment:
        destination = Destination.objects.create(name=validated_data["name"])
        return self.update(Deployment(destination=destination), validated_data)

    def update(self, instance: Deployment, validated_data: dict[str, Any]) -> Deployment:
        validated_data.pop("name", None)
        super().update(instance, validated_data)
        place(self.presence.workers)
        delete_stale_drains(self.presence.workers)
        instance.refresh_from_db()
        return instance


class DraftSerializer(DeploymentSerializer):
    """A deployment that is only checked, so it needs no name, and may have one that is taken."""

    name = Name(required=False)

    def validate_name(self, name: str) -> str:
        return name

    def unsaved(self) -> Deployment:
        deployment = copy.copy(self.instance or Deployment())
        for name in self.validated_data.keys() - {"name"}:
            setattr(deployment, name, self.validated_data[name])
        return deployment


class RestartSerializer(Strict):
    workers = serializers.ListField(child=serializers.CharField())


class LogQuerySerializer(Strict):
    replica = serializers.IntegerField(min_value=0, max_value=MAX_REPLICAS - 1, default=0)


class LogSerializer(Strict):
    engine = serializers.CharField()
    lines = serializers.ListField(child=serializers.CharField())
