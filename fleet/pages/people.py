"""The pages of people and of API tokens."""

from typing import Any

from django.db.models import Count, Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from fleet.models import ApiToken, DevKey, Role, Tenant, User
from fleet.models.keys import NO_KEYS
from fleet.pages.account import PASSWORD_ADVICE
from fleet.pages.editor import Editor, SecretPage
from fleet.pages.forms import Form, Input
from fleet.pages.listing import page_of, tenant_names
from fleet.serializers.people import ApiTokenSerializer, UserSerializer
from fleet.serializers.warnings import likely_typo, listed

_READ_ONLY = "Read-only sees everything and changes nothing."


def _role(meaning: str, *roles: Role) -> Input:
    choices = {role.value: str(role.label) for role in roles}
    return Input("role", "Role", meaning, "select", choices=choices)


def people(request: HttpRequest) -> HttpResponse:
    search = request.GET.get("q", "").replace("\0", "").strip()
    found = User.objects.prefetch_related("tenants").order_by("username")
    if search:
        in_tenant = User.objects.filter(tenants__name__icontains=search)
        found = found.filter(Q(username__icontains=search) | Q(pk__in=in_tenant))
    counted = found.annotate(
        token_count=Count("tokens", distinct=True),
        key_count=Count("keys", filter=Q(keys__revoked_at=None), distinct=True),
    )
    context = {"section": "people", "search": search, "page": page_of(request, counted)}
    return render(request, "people/index.html", context)


def tokens(request: HttpRequest) -> HttpResponse:
    found = ApiToken.objects.select_related("user").order_by("-id")
    context = {"section": "tokens", "page": page_of(request, found)}
    return render(request, "people/tokens.html", context)


class UserEditor(Editor):
    noun = "user"
    section = "people"
    objects = User.objects.all()
    serializer = UserSerializer
    removal_verb = "Remove"
    removal_effect = "They are signed out, and their dev keys and API tokens stop working."

    def inputs(self, target: User | None) -> list[Input]:
        meaning = f"{_READ_ONLY} A member has only their own keys, requests and usage."
        access = [
            _role(meaning, Role.READ_ONLY, Role.MEMBER, Role.ADMIN),
            Input(
                "tenants",
                "Tenants",
                "In which a member may make keys. Leaving one revokes their keys in it.",
                "several",
                "Other tenants, one a line",
                choices={name: name for name in tenant_names()},
            ),
        ]
        if target is None:
            return [
                Input("username", "Username", placeholder="ada", required=True),
                Input("password", "Password", PASSWORD_ADVICE, "secret", required=True),
                *access,
            ]
        # One's own password has a page that asks for the old one.
        if target == self.request.user or target.issuer:
            return access
        meaning = "Signs them out everywhere. A blank field keeps the password."
        return [*access, Input("password", "New password", meaning, "secret", replaces="password")]

    def payload(self, target: User | None, form: Form) -> dict[str, object]:
        return form.payload()  # a cleared list is null, which is the empty list

    def keys_touched(self) -> Q:
        return DevKey.owned_by(self.kwargs.get("pk"))

    def warnings(self, target: User | None, change: dict[str, Any]) -> list[str]:
        named = change.get("tenant_names", ())
        return [warning for name in named for warning in likely_typo(Tenant, name)]

    def removal_warnings(self, target: User) -> list[str]:
        found = []
        if keys := target.live_keys:
            found.append(f"These dev keys are revoked: {listed(keys)}.")
        if tokens := target.tokens.all():
            found.append(f"These API tokens stop working: {listed(tokens)}.")
        if target.issuer:
            found.append(
                "While the identity provider has them in a mapped group, they can sign in again, "
                "to a new account with no keys. Remove them there as well."
            )
        return found


class TokenEditor(Editor):
    noun = "API token"
    section = "tokens"
    objects = ApiToken.objects.all()
    serializer = ApiTokenSerializer
    in_catalog = False
    removal_verb = "Revoke"
    removal_effect = "Scripts that carry it get 401 from now on."

    def inputs(self, target: ApiToken | None) -> list[Input]:
        name = Input("name", "Name", "What will use it.", placeholder="ci", required=True)
        return [name] if target else [name, _role(_READ_ONLY, Role.READ_ONLY, Role.ADMIN)]

    def keys_touched(self) -> Q:
        return NO_KEYS

    def created(self, target: ApiToken) -> HttpResponse:
        url = self.request.build_absolute_uri("/").rstrip("/")
        example = (
            f"export ACE_ADMIN_TOKEN={target.secret}\n"
            f'curl {url}/api/v1/destinations -H "Authorization: Bearer $ACE_ADMIN_TOKEN"\n'
            f"ace-fleet export --url {url} > fleet.yaml"
        )
        context = {"section": self.section, "snippets": {"Shell": example}}
        return SecretPage(self.request, "people/token_created.html", target, **context)
