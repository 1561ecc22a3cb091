"""Checks the settings of single sign-on against the identity provider."""

from collections.abc import Iterator

from click import ClickException

from ace_fleet.doctor.findings import Finding, ok, refused, warn
from ace_fleet.environment import setting, sso_settings

_CHECK = "sign-on"


def identity_provider() -> Iterator[Finding]:
    """Only a bad setting fails: without the provider, local users and every key still work."""
    try:
        sso = sso_settings()
    except ClickException as error:
        yield refused(_CHECK, error.message)
        return
    if sso is None:
        return
    from fleet.sso.provider import SignInFailed, discover  # slow to import

    try:
        issuer = discover(sso)["issuer"]
    except SignInFailed as failure:
        fix = f"Check that {sso.discovery_url} is served, and names ACE_OIDC_ISSUER as its issuer."
        yield warn(_CHECK, f"{failure} {failure.__cause__}", fix)
        return
    if not issuer.startswith("https:"):
        fix = "Outside a trial, give ACE_OIDC_ISSUER an https address."
        yield warn(_CHECK, f"The client secret and tokens travel to {issuer} unencrypted.", fix)
    console = setting("ACE_CONSOLE_URL").rstrip("/") or "CONSOLE"
    yield ok(_CHECK, f"{issuer} answers. It must allow the redirect {console}/login/sso/callback/")
