"""Adds authentication and the shared error responses to the OpenAPI document."""

from typing import Any

from drf_spectacular.extensions import OpenApiAuthenticationExtension
from drf_spectacular.openapi import AutoSchema

_DETAIL = {"type": "object", "properties": {"detail": {"type": "string"}}}
_BY_FIELD = {"type": "object", "additionalProperties": {}, "example": {"name": ["What is wrong."]}}
_UNAUTHORIZED = {"401": ("No valid API token.", _DETAIL)}
_READ_ONLY = {"403": ("The token is read-only.", _DETAIL)}
_BAD_REQUEST = {"400": ("A bad or unknown field. Nothing was changed.", _BY_FIELD)}
_IN_USE = {"409": ("It is in use. The detail names what uses it.", _DETAIL)}
_REFUSALS = {"GET": _UNAUTHORIZED, "DELETE": _UNAUTHORIZED | _READ_ONLY | _IN_USE}


class BearerToken(OpenApiAuthenticationExtension):  # type: ignore[no-untyped-call]
    target_class = "fleet.api.auth.TokenAuthentication"
    name = "token"

    def get_security_definition(self, auto_schema: AutoSchema) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer", "description": "An admin or read-only token."}


class Operations(AutoSchema):
    def get_operation(self, *route: Any, **options: Any) -> dict[str, Any] | None:
        operation = super().get_operation(*route, **options)
        if operation is None:
            return None
        refusals = _REFUSALS.get(self.method, _BAD_REQUEST | _UNAUTHORIZED | _READ_ONLY)
        for status, (meaning, body) in refusals.items():
            described = {"description": meaning, "content": {"application/json": {"schema": body}}}
            operation["responses"].setdefault(status, described)
        return operation


def without_trailing_slashes(endpoints: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Lists each path without its optional trailing slash, as the manual does."""
    return [(path.rstrip("/"), *rest) for path, *rest in endpoints]
