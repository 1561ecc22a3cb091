"""The forms that create, edit and revoke a dev key."""

from dataclasses import replace
from typing import Any

from django.db.models import Q
from django.http import HttpResponse
from django.shortcuts import get_object_or_404

from bus.catalog import lower_priority
from fleet.access.roles import is_member, open_to_members
from fleet.access.visibility import visible_to
from fleet.catalog.routes import models_of
from fleet.models import DevKey, Tenant, User
from fleet.models.tenants import DEFAULT_TENANT
from fleet.pages.editor import Editor
from fleet.pages.forms import Input
from fleet.pages.keys import show_secret, switches
from fleet.pages.limits import PRIORITIES, budget_inputs, limit_input, models_input, rate_inputs
from fleet.pages.listing import tenant_names
from fleet.serializers.keys import DevKeySerializer
from fleet.serializers.member_keys import key_serializer_for
from fleet.serializers.warnings import likely_typo

_OWNERS_OFFERED = 1000


@open_to_members
class KeyEditor(Editor):
    noun = "dev key"
    section = "keys"
    objects = DevKey.unrevoked()
    serializer = DevKeySerializer
    template = "keys/form.html"
    removal_verb = "Revoke"
    removal_effect = "Running requests finish, and new ones get 401."

    def find(self) -> DevKey | None:
        keys = visible_to(self.request.user).keys()
        return get_object_or_404(keys, **self.kwargs) if self.kwargs else None

    def serializer_class(self) -> type[DevKeySerializer]:
        return key_serializer_for(self.request.user)

    def inputs(self, target: DevKey | None) -> list[Input]:
        usernames = User.objects.order_by("username").values_list("username", flat=True)
        inputs = [
            Input("name", "Name", placeholder="support-bot", required=True),
            Input(
                "tenant",
                "Tenant",
                "Keys of one tenant share a cache, pins and rules; tenants never do. "
                "A new name creates one.",
                placeholder=DEFAULT_TENANT,
                suggestions=tenant_names(),
            ),
            Input(
                "owner",
                "Owner",
                "A member sees and manages the keys that they own. Removing the owner revokes it.",
                placeholder="Nobody",
                suggestions=usernames[:_OWNERS_OFFERED],
            ),
            models_input("With none ticked or typed, it may use every alias that its tenant may."),
            *rate_inputs(),
            limit_input("max_concurrent", "Concurrent requests"),
            *budget_inputs(),
            Input(
                "priority",
                "Priority",
                "Under overload, interactive requests go first and batch requests last.",
                "select",
                choices=PRIORITIES,
            ),
            Input("expires_at", "Expires", "In UTC. Blank is never.", "moment"),
        ]
        return self._for_a_member(inputs, target) if is_member(self.request) else inputs

    def _for_a_member(self, inputs: list[Input], target: DevKey | None) -> list[Input]:
        """Offers only their own tenants, and those tenants' models and priorities."""
        tenants = [target.tenant] if target else list(visible_to(self.request.user).tenants())
        models = sorted({name for names in models_of(tenants).values() for name in names})
        priorities = {
            name: label
            for name, label in PRIORITIES.items()
            if any(lower_priority(name, each.max_priority) == name for each in tenants)
        }
        changes: dict[str, dict[str, Any]] = {
            "name": {"placeholder": "laptop"},
            "tenant": {
                "kind": "select",
                "help": "The key shares this tenant's cache, limits and budget.",
                "choices": {each.name: each.name for each in tenants},
                "suggestions": (),
            },
            "models": {"choices": {name: name for name in models}},
            "priority": {"choices": priorities},
        }
        left_out = ("owner", "tenant") if target else ("owner",)
        kept = (each for each in inputs if each.name not in left_out)
        return [replace(each, **changes.get(each.name, {})) for each in kept]

    def context(self, target: DevKey | None) -> dict[str, Any]:
        return {"row": switches(target)[0]} if target else {}

    def keys_touched(self) -> Q:
        return DevKey.only(self.kwargs.get("pk"))

    def warnings(self, target: DevKey | None, change: dict[str, Any]) -> list[str]:
        found = likely_typo(Tenant, change.get("tenant"))  # a member's is known to exist
        if visible_to(self.request.user).keys().filter(name=change.get("name")).exists():
            found.append(f"Another dev key is already named “{change['name']}”.")
        tenant = change.get("tenant") or DEFAULT_TENANT
        if target and "tenant" in change and tenant != target.tenant.name:
            found.append(f"The key will no longer reuse the cache and pins of “{target.tenant}”.")
            following = target.rules.filter(tenant=target.tenant)
            found += [f"Its {rule} follows it to the new tenant." for rule in following]
        return found

    def removal_warnings(self, target: DevKey) -> list[str]:
        rules = target.rules.all()
        if rules and is_member(self.request):
            return ["An admin has given this key routes of its own. A new key will not have them."]
        return [f"This also deletes {rule}." for rule in rules]

    def created(self, target: DevKey) -> HttpResponse:
        return show_secret(self.request, target)
