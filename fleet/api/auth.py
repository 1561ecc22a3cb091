"""Authenticates REST calls by API token. Dev keys are not accepted here."""

from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.request import Request

from fleet.models import ApiToken, User


class TokenAuthentication(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[User, ApiToken] | None:
        header = request.headers.get("Authorization")
        if header is None:
            return None
        if token := ApiToken.from_authorization(header):
            return token.user, token
        raise AuthenticationFailed(
            "Send an API token as `Authorization: Bearer <token>`. Dev keys work only under /v1."
        )

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"
