"""The catalog, arranged to look up a credential's key and the rules for a model name."""

from collections import defaultdict
from collections.abc import Iterable
from hashlib import blake2b
from itertools import product
from math import inf, log

from bus.catalog import Catalog, Destination, DevKey, Rule, Task, Tenant
from bus.secret import credential_digest
from gateway.dialects.dialect import ROUTES
from gateway.errors import ApiError, BadRequest

_MODELS_IN_AN_ERROR = 50


class RoutingTable:
    def __init__(self, catalog: Catalog) -> None:
        self._keys = {key.digest: key for key in catalog.keys}
        self._tenants = {each.name: each for each in catalog.tenants}
        self.prices = catalog.prices
        self.hash_end_users = catalog.hash_end_users
        self.destinations = {each.name: each for each in catalog.destinations}
        self._rules: dict[str, list[Rule]] = defaultdict(list)
        for rule in catalog.rules:
            self._rules[rule.model_alias].append(rule)
        wildcards = (alias for alias in self._rules if "*" in alias)
        self._wildcards = sorted(wildcards, key=lambda alias: (-len(alias.replace("*", "")), alias))
        self._reached_by: dict[str, set[str]] = {}  # see `shares_engines`

    def key(self, credential: str, now: float) -> DevKey:
        if not credential:
            cause = "No API key was sent. Send a dev key as `Authorization: Bearer KEY`."
        elif (key := self._keys.get(credential_digest(credential))) is None:
            cause = "This API key is unknown or was revoked. Ask for a new dev key."
        elif key.expires_at is not None and key.expires_at <= now:
            cause = "This API key has expired. Ask for a new dev key."
        else:
            return key
        raise ApiError(401, "invalid_api_key", cause)

    def tenant(self, key: DevKey) -> Tenant:
        """A grant may name a tenant that has since been renamed, which then has no limits."""
        return self._tenants.get(key.tenant) or Tenant(id=0, name=key.tenant, namespace=key.tenant)

    def aliases(self, key: DevKey) -> dict[str, list[Rule]]:
        """The names that this key may ask for, with the rules behind each."""
        listed = (*key.models, *self.tenant(key).models)
        names = sorted({*self._rules, *(name for name in listed if "*" not in name)})
        return {name: rules for name in names if (rules := self.find(key, name))}

    def rules(self, key: DevKey, model: str) -> list[Rule]:
        """The rules of the alias that `model` names: an exact one, else the longest wildcard."""
        if rules := self.find(key, model):
            return rules
        names = list(self.aliases(key))
        listed = ", ".join(names[:_MODELS_IN_AN_ERROR]) or "none yet; add a routing rule"
        if len(names) > _MODELS_IN_AN_ERROR:
            listed += ", and more at /v1/models"
        message = f"The model `{model}` does not exist for this key. Its models: {listed}."
        raise ApiError(404, "model_not_found", message, param="model")

    def allowing(self, rules: list[Rule], steering_fields: list[str]) -> list[Rule]:
        """The rules whose destinations allow all of a request's steering fields."""
        for name in steering_fields:
            allowed = [
                each.name for each in self.destinations.values() if name in each.allowed_fields
            ]
            rules = [rule for rule in rules if rule.destination in allowed]
            if not rules:
                raise BadRequest(
                    f"`{name}` steers the engine's internals and is not allowed. Remove it, or "
                    "ask for it to be added to the destination's allowed_fields.",
                    name,
                )
        return rules

    def serving(self, rules: list[Rule], route: str, model: str) -> list[Rule]:
        """The rules whose models can answer on this route."""
        able = [rule for rule in rules if route in ROUTES[self.destination(rule.destination).task]]
        if not able:
            task = self.task_of(rules)
            kind = "an embedding" if task == "embed" else "a rerank"
            message = f"`{model}` is {kind} model. Call it at /v1/{ROUTES[task][0]}."
            raise BadRequest(message, "model")
        return able

    def task_of(self, rules: Iterable[Rule]) -> Task:
        """What an alias with these rules is for. It generates if any of them can."""
        tasks = {self.destination(rule.destination).task for rule in rules}
        return next((task for task in ROUTES if task in tasks), "generate")

    def destination(self, name: str) -> Destination:
        return self.destinations.get(name) or Destination(name=name)

    def shares_engines(self, destination: str, tenant: str) -> bool:
        """Whether a key of another tenant can reach one of this destination's engines."""
        if destination not in self._reached_by:
            self._reached_by[destination] = self._two_tenants_of(destination)
        return bool(self._reached_by[destination] - {tenant})

    def _two_tenants_of(self, destination: str) -> set[str]:
        """Its tenants, up to two, with those of any destination that has one of its endpoints."""
        urls = set(self.destination(destination).endpoints)
        names = {destination}
        names |= {each.name for each in self.destinations.values() if urls & {*each.endpoints}}
        aliases = [
            alias
            for alias, rules in self._rules.items()
            if any(rule.destination in names for rule in rules)
        ]
        tenants: set[str] = set()
        for key, alias in product(self._keys.values(), aliases):
            if len(tenants) == 2:
                break
            if key.tenant not in tenants:
                # A wildcard may overlap any of a key's `models`.
                rules = self._applicable(key, alias) if "*" in alias else self.find(key, alias)
                if any(rule.destination in names for rule in rules):
                    tenants.add(key.tenant)
        return tenants

    def find(self, key: DevKey, model: str) -> list[Rule]:
        """As `rules`, but empty where that would refuse."""
        for allowed in key.models, self.tenant(key).models:
            if allowed and not any(matches(pattern, model) for pattern in allowed):
                return []
        if rules := self._applicable(key, model):
            return rules
        for alias in self._wildcards:
            if matches(alias, model) and (rules := self._applicable(key, alias)):
                return rules
        return []

    def _applicable(self, key: DevKey, alias: str) -> list[Rule]:
        """A key's own rules replace its tenant's, and those replace everyone's."""
        rules = [
            rule
            for rule in self._rules.get(alias, ())
            if rule.dev_key in (None, key.id) and rule.tenant in (None, key.tenant)
        ]
        if len(rules) < 2:
            return rules
        return (
            [rule for rule in rules if rule.dev_key is not None]
            or [rule for rule in rules if rule.tenant is not None]
            or rules
        )


def in_order(rules: list[Rule], conversation: bytes) -> list[Rule]:
    """The order in which to try rules: by priority, then by weighted rendezvous hash.

    So a conversation keeps its rule from turn to turn, and a change of weights moves only the
    conversations that it must.
    """
    if len(rules) < 2:
        return rules

    def rank(rule: Rule) -> tuple[int, float]:
        digest = blake2b(b"%b%d" % (conversation, rule.id), digest_size=6).digest()
        draw = (int.from_bytes(digest) + 0.5) / 2**48
        return rule.priority, -log(draw) / rule.weight if rule.weight > 0 else inf

    return sorted(rules, key=rank)


def matches(pattern: str, name: str) -> bool:
    """Whether `name` fits `pattern`, in which only `*` is special."""
    if "*" not in pattern:
        return pattern == name
    first, *middle, last = pattern.split("*")
    position = len(first)
    for piece in middle:
        if (found := name.find(piece, position)) < 0:
            return False
        position = found + len(piece)
    return name.startswith(first) and name.endswith(last) and len(name) - len(last) >= position
