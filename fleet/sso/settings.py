"""The ACE_OIDC_* variables."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

_DISCOVERY_PATH = "/.well-known/openid-configuration"
_REQUIRED = ("ACE_OIDC_ISSUER", "ACE_OIDC_CLIENT_ID", "ACE_OIDC_CLIENT_SECRET")


@dataclass(frozen=True)
class SsoSettings:
    discovery_url: str
    client_id: str
    client_secret: str = field(repr=False)
    scopes: tuple[str, ...]
    groups_claim: str
    admin_groups: frozenset[str]
    read_only_groups: frozenset[str]


def read_sso_settings(setting: Callable[[str], str]) -> SsoSettings | None:
    """None if single sign-on is off. Raises ValueError, whose last sentence is the fix."""
    issuer, client_id, client_secret = map(setting, _REQUIRED)
    if not (issuer or client_id or client_secret):
        return None
    if missing := [name for name in _REQUIRED if not setting(name)]:
        raise ValueError(f"Single sign-on is partly set up. Set {' and '.join(missing)} as well.")
    if not re.fullmatch(r"https?://[^\s/?#@]+[^\s?#]*", issuer):
        raise ValueError("Write ACE_OIDC_ISSUER as a URL, such as https://login.example.com/acme.")
    scopes = (setting("ACE_OIDC_SCOPES") or "profile email").replace(",", " ").split()
    return SsoSettings(
        discovery_url=issuer.rstrip("/").removesuffix(_DISCOVERY_PATH) + _DISCOVERY_PATH,
        client_id=client_id,
        client_secret=client_secret,
        scopes=tuple(dict.fromkeys(["openid", *scopes])),
        groups_claim=setting("ACE_OIDC_GROUPS_CLAIM") or "groups",
        admin_groups=_groups(setting("ACE_OIDC_ADMIN_GROUPS")),
        read_only_groups=_groups(setting("ACE_OIDC_READ_ONLY_GROUPS")),
    )


def _groups(text: str) -> frozenset[str]:
    """Commas separate names, unless semicolons do: an LDAP name has commas of its own."""
    names = text.split(";" if ";" in text else ",")
    return frozenset(name.strip() for name in names if name.strip())
