"""Reads a person's name and groups from the claims that a provider makes about them."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Claims = Mapping[str, Any]

NAME_CLAIMS = ("preferred_username", "email", "name")
_NAME_LENGTH = 140  # leaves room for the number that makes a username unique


@dataclass(frozen=True)
class Identity:
    issuer: str
    subject: str
    name: str  # only proposes a username; an account is never found by it
    groups: frozenset[str]


def name_in(claims: Claims) -> str:
    """The first usable name, in the characters that a username may have."""
    for claim in (*NAME_CLAIMS, "sub"):
        if isinstance(claims.get(claim), str):
            text = unicodedata.normalize("NFKC", claims[claim])
            if name := re.sub(r"[^\w.@+-]+", "-", text).strip("-"):
                return name[:_NAME_LENGTH]
    return "user"


def groups_in(claims: Claims, claim: str) -> frozenset[str] | None:
    """None if the claim is absent. It may be a path, such as Keycloak's `realm_access.roles`."""
    value: Any = claims
    for part in [claim] if claim in claims else claim.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    if value is None:
        return None
    listed = value if isinstance(value, list | Mapping) else [value]
    return frozenset(str(each) for each in listed if isinstance(each, str | int))
