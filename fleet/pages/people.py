"""The pages of people and of API tokens."""

from django.db.models import Count
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from fleet.models import ApiToken, Role, User
from fleet.pages.account import PASSWORD_ADVICE
from fleet.pages.editor import Editor, SecretPage
from fleet.pages.forms import Input
from fleet.pages.listing import page_of
from fleet.serializers.people import ApiTokenSerializer, UserSerializer
from fleet.serializers.warnings import listed

_ROLE = Input(
    "role",
    "Role",
    "Read-only sees everything and changes nothing.",
    "select",
    choices={role.value: str(role.label) for role in (Role.READ_ONLY, Role.ADMIN)},
)


def people(request: HttpRequest) -> HttpResponse:
    found = User.objects.annotate(token_count=Count("tokens")).order_by("username")
    context = {"section": "people", "page": page_of(request, found)}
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
    in_catalog = False
    removal_verb = "Remove"
    removal_effect = "They are signed out, and every API token that they created stops working."

    def inputs(self, target: User | None) -> list[Input]:
        if target is None:
            return [
                Input("username", "Username", placeholder="ada", required=True),
                Input("password", "Password", PASSWORD_ADVICE, "secret", required=True),
                _ROLE,
            ]
        if target == self.request.user:  # one's own password has a page that asks for the old one
            return [_ROLE]
        meaning = "Signs them out everywhere. A blank field keeps the password."
        return [_ROLE, Input("password", "New password", meaning, "secret")]

    @classmethod
    def removal_warnings(cls, target: User) -> list[str]:
        tokens = target.tokens.all()
        return [f"These API tokens stop working: {listed(tokens)}."] if tokens else []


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
        return [name] if target else [name, _ROLE]

    def created(self, target: ApiToken) -> HttpResponse:
        url = self.request.build_absolute_uri("/").rstrip("/")
        example = (
            f"export ACE_ADMIN_TOKEN={target.secret}\n"
            f'curl {url}/api/v1/destinations -H "Authorization: Bearer $ACE_ADMIN_TOKEN"\n'
            f"ace-fleet export --url {url} > fleet.yaml"
        )
        context = {"section": self.section, "snippets": {"Shell": example}}
        return SecretPage(self.request, "people/token_created.html", target, **context)
