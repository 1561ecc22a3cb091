"""The sections of the configuration document, one class for each kind of object."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any, ClassVar

from rest_framework.exceptions import ValidationError

from fleet.clients.bus import fleet_secret
from fleet.configuration.section import Entry, Section, clean_name
from fleet.configuration.users import Users
from fleet.models import (
    Deployment,
    Destination,
    DevKey,
    ModelAlias,
    RoutingRule,
    Tenant,
    UsageSettings,
    Webhook,
)
from fleet.serializers.deployments import DeploymentSerializer
from fleet.serializers.destinations import HOSTED_FIELDS, DestinationSerializer
from fleet.serializers.fields import Name
from fleet.serializers.keys import DevKeySerializer
from fleet.serializers.routing import AliasSerializer, RuleSerializer
from fleet.serializers.tenants import TenantSerializer
from fleet.serializers.usage import UsageSettingsSerializer
from fleet.serializers.webhooks import WebhookSerializer, whole_url


class Destinations(Section):
    title = "destinations"
    objects = Destination.objects.filter(deployment=None).select_related("deployment")
    serializer = DestinationSerializer
    extras: ClassVar[Entry] = {"has_api_key": False, "has_headers": False}
    kept_if_omitted = ("media_urls",)

    def describe(self, target: Destination) -> Entry:
        return super().describe(target) | {name: getattr(target, name) for name in self.extras}

    def save(self, target: Destination | None, entry: Entry) -> Any:
        """A blank `api_key`, as an unset variable leaves it, keeps the stored one."""
        stored = target.encrypted_api_key if target else ""
        if str(entry.get("api_key", "")).strip() in ("", stored and fleet_secret().decrypt(stored)):
            entry = {name: entry[name] for name in entry if name != "api_key"}
        saved = super().save(target, entry)
        for name, title in (("api_key", "API key"), ("headers", "headers")):
            if str(entry[f"has_{name}"]).lower() == "true" and not getattr(saved, f"has_{name}"):
                self.missing_secrets.append(
                    f"Destination “{saved}” needs its {title}, which an export never holds. "
                    f"Use the console, or add `{name}` to the file."
                )
        return saved


class Deployments(Section):
    title = "deployments"
    objects = Deployment.objects.select_related("destination")
    serializer = DeploymentSerializer
    extras: ClassVar[Entry] = {
        **{name: getattr(Destination(), name) for name in HOSTED_FIELDS},
        "has_env": False,
    }
    kept_if_omitted = ("media_urls",)

    def describe(self, target: Deployment) -> Entry:
        destination = DestinationSerializer(target.destination).data
        hosted = {name: destination[name] for name in HOSTED_FIELDS}
        return super().describe(target) | hosted | {"has_env": bool(target.encrypted_env)}

    def save(self, target: Deployment | None, entry: Entry) -> Any:
        saved = super().save(target, entry)
        fields = {name: entry[name] for name in HOSTED_FIELDS}
        destination = DestinationSerializer(saved.destination, fields, partial=True)
        destination.is_valid(raise_exception=True)
        destination.save()
        if str(entry["has_env"]).lower() == "true" and not saved.encrypted_env:
            self.missing_secrets.append(
                f"Deployment “{saved}” needs its environment variables, which an export never "
                "holds. Enter them in the console, or give them as `env` in its `options`."
            )
        return saved


class Aliases(Section):
    title = "model_aliases"
    objects = ModelAlias.objects.all()
    serializer = AliasSerializer

    def complete(self, given: object) -> Entry:
        return super().complete({"name": given} if isinstance(given, str) else given)


class Tenants(Section):
    title = "tenants"
    objects = Tenant.objects.prefetch_related("allowed__alias")
    serializer = TenantSerializer

    def complete(self, given: object) -> Entry:
        return super().complete({"name": given} if isinstance(given, str) else given)


class Keys(Section):
    """Dev keys may share a name, and are then told apart by `ref`. An id would differ between
    fleets, and a position would change when the file is edited.

    A name means a key only together with its owner, since a member may choose any name.
    """

    title = "dev_keys"
    objects = DevKey.unrevoked()
    serializer = DevKeySerializer
    extras: ClassVar[Entry] = {"ref": None}
    always_written = ("skills",)

    def __init__(self) -> None:
        super().__init__()
        self._name_counts = Counter(key.name for key in self.stored if not key.owner)
        self._ambiguous: set[Hashable] = set()

    def identity(self, entry: Entry) -> Hashable:
        if entry["ref"]:
            return "ref", clean_name(entry["ref"])
        return _by_name(clean_name(entry.get("name")), clean_name(entry["owner"]))

    def is_prunable(self, target: DevKey) -> bool:
        return target.owner is None  # its owner may have made it after the file was written

    def describe(self, target: DevKey) -> Entry:
        ref = target.ref if target.owner or self._name_counts[target.name] > 1 else None
        return {"name": target.name, "ref": ref} | super().describe(target)

    def index(self, entries: list[Entry]) -> dict[Hashable, Any]:
        found: dict[Hashable, DevKey] = {("ref", key.ref): key for key in self.stored}
        claimed = set(map(self.identity, entries))
        for key in self.stored:
            name: Hashable = _by_name(key.name, key.owner.username if key.owner else None)
            if ("ref", key.ref) not in claimed and found.setdefault(name, key) != key:
                self._ambiguous.add(name)
        found = {name: key for name, key in found.items() if name not in self._ambiguous}
        for entry in entries:  # an entry may give an owner to a key that has none
            ownerless = _by_name(clean_name(entry.get("name")), None)
            name = self.identity(entry)
            is_new = not (entry["ref"] or name in found or name in self._ambiguous)
            if is_new and ownerless in found and ownerless not in claimed:
                found[name] = found.pop(ownerless)
        return found

    def save(self, target: DevKey | None, entry: Entry) -> Any:
        if self.identity(entry) in self._ambiguous:
            problem = "Several keys have this name. Add the `ref` that a new export shows."
            raise ValidationError({"name": problem})
        try:
            ref = entry["ref"] and Name().run_validation(entry["ref"])
        except ValidationError as error:
            raise ValidationError({"ref": error.detail}) from None
        key = super().save(target, entry)
        if target is None:
            DevKey.objects.filter(pk=key.pk).update(ref=ref or key.ref)
            self.new_keys.append({"id": key.pk, "name": key.name, "key": key.secret})
        return key


def _by_name(name: str | None, owner: str | None) -> Hashable:
    return "name", name, owner and owner.casefold()


class Rules(Section):
    """Ids differ between fleets, so a rule gives its dev key by name, or else by `ref`."""

    title = "routing_rules"
    objects = RoutingRule.objects.select_related("model_alias", "destination", "tenant", "dev_key")
    serializer = RuleSerializer

    def __init__(self) -> None:
        super().__init__()
        self._keys: dict[str | None, list[int]] = defaultdict(list)
        keys = DevKey.unrevoked().values_list("id", "name", "ref", "owner")
        for pk, name, _, owner in keys:
            if owner is None:  # or a member could draw a rule to their key by its name
                self._keys[name].append(pk)
        self._keys |= {ref: [pk] for pk, _, ref, _ in keys}

    def identity(self, entry: Entry) -> Hashable:
        parts = ("model_alias", "destination", "upstream_model", "tenant")
        return *(clean_name(entry.get(part)) for part in parts), self._key_id(entry)

    def describe(self, target: RoutingRule) -> Entry:
        key = target.dev_key
        label = key and (key.name if self._keys[key.name] == [key.pk] else key.ref)
        return super().describe(target) | {"dev_key": label}

    def complete(self, given: object) -> Entry:
        entry = super().complete(given)
        self._key_id(entry)
        return entry

    def save(self, target: RoutingRule | None, entry: Entry) -> Any:
        return super().save(target, entry | {"dev_key": self._key_id(entry)})

    def _key_id(self, entry: Entry) -> int | None:
        if entry["dev_key"] is None:
            return None
        match self._keys[clean_name(entry["dev_key"])]:
            case [pk]:
                return pk
            case []:
                problem = (
                    "No dev key has this name or `ref`. One that has an owner needs its `ref`."
                )
            case _:
                problem = "Several dev keys have this name. Give the `ref` of one."
        raise ValidationError({"dev_key": problem})


class Webhooks(Section):
    """An entry without a name is matched by its URL."""

    title = "webhooks"
    objects = Webhook.objects.all()
    serializer = WebhookSerializer

    def identity(self, entry: Entry) -> Hashable:
        return super().identity(entry) or ("url", clean_name(entry.get("url")))

    def index(self, entries: list[Entry]) -> dict[Hashable, Any]:
        return super().index(entries) | {("url", whole_url(each)): each for each in self.stored}


class Usage(Section):
    """The usage settings. An omitted field keeps its value: a default could shorten retention."""

    title = "usage"
    objects = UsageSettings.objects.all()
    serializer = UsageSettingsSerializer

    def complete(self, given: object) -> Entry:
        super().complete(given)
        assert isinstance(given, dict)
        return given

    def save(self, target: UsageSettings | None, entry: Entry) -> Any:
        return super().save(UsageSettings.locked(), entry)


# An object comes after those that it may refer to.
LISTS: tuple[type[Section], ...] = (
    Destinations,
    Deployments,
    Aliases,
    Tenants,
    Users,
    Keys,
    Rules,
    Webhooks,
)
