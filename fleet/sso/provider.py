"""Runs the authorization code flow. Authlib checks the state, the nonce, PKCE and the ID token."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import MismatchingStateError
from authlib.integrations.django_client import DjangoIntegration, DjangoOAuth2App
from django.http import HttpRequest, HttpResponse
from joserfc.errors import JoseError
from requests import RequestException, Timeout

from fleet.sso.claims import NAME_CLAIMS, Claims, Identity, groups_in, name_in
from fleet.sso.settings import SsoSettings

TIMEOUT_SECONDS = 5.0
MAX_CALLS = 64  # at once; anyone can start a sign-in, and each holds a thread

_NAME = "sso"
_calls = threading.BoundedSemaphore(MAX_CALLS)


class SignInFailed(Exception):
    """The provider vouched for nobody. The message is for the person who tried."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def discover(sso: SsoSettings) -> dict[str, Any]:
    """The provider's description of itself, once its issuer has been checked."""
    with _provider(sso) as provider:
        return provider.load_server_metadata()


def redirect_to_provider(sso: SsoSettings, request: HttpRequest, callback: str) -> HttpResponse:
    with _provider(sso) as provider:
        return provider.authorize_redirect(request, callback)


def identify(sso: SsoSettings, request: HttpRequest) -> Identity:
    """The person whom the provider has sent back with this request."""
    with _provider(sso) as provider:
        token = provider.authorize_access_token(request)
        if "id_token" not in token:  # without one, `userinfo` would be unverified
            raise SignInFailed("The identity provider sent no ID token.", 502)
        claims: Claims = token["userinfo"]
        is_complete = groups_in(claims, sso.groups_claim) is not None and any(
            name in claims for name in NAME_CLAIMS
        )
        if not is_complete and "userinfo_endpoint" in provider.server_metadata:
            claims = {**provider.userinfo(token=token), **claims}
        return _identity(claims, sso.groups_claim)


def _identity(claims: Claims, groups_claim: str) -> Identity:
    groups, subject = groups_in(claims, groups_claim), claims["sub"]
    # Entra ID sends only a pointer for over 200 groups. To read that as none would revoke keys.
    if groups is None and groups_claim in claims.get("_claim_names", ()):
        raise SignInFailed(
            "You are in more groups than the identity provider lists. "
            "Ask an admin to have it send only the groups that are assigned to this application.",
            403,
        )
    if not (isinstance(subject, str) and 0 < len(subject) <= 255 and subject.isprintable()):
        raise SignInFailed("The identity provider sent an invalid subject.", 502)
    return Identity(claims["iss"], subject, name_in(claims), groups or frozenset())


@contextmanager
def _provider(sso: SsoSettings) -> Iterator[DjangoOAuth2App]:
    """A new client each time, so that it has the provider's present endpoints and signing keys."""
    if not _calls.acquire(blocking=False):
        raise SignInFailed("Too many sign-ins are waiting for the identity provider.", 503)
    try:
        yield DjangoOAuth2App(
            DjangoIntegration(_NAME),
            _NAME,
            client_id=sso.client_id,
            client_secret=sso.client_secret,
            server_metadata_url=sso.discovery_url,
            client_kwargs={
                "scope": " ".join(sso.scopes),
                "code_challenge_method": "S256",
                "default_timeout": TIMEOUT_SECONDS,
            },
        )
    except MismatchingStateError as error:
        stale = "This sign-in is too old, or began in another browser or at another address."
        raise SignInFailed(stale, 400) from error
    except (AuthlibBaseError, JoseError) as error:
        if error.error == "access_denied":
            raise SignInFailed("The identity provider did not let you in.", 403) from error
        # The description is left to the log, since a link could put any sentence into it.
        code = str(error.error).partition(" ")[0][:40]
        raise SignInFailed(f"The sign-in was refused ({code}).", 400) from error
    except Timeout as error:
        raise SignInFailed("The identity provider does not answer.", 504) from error
    except RequestException as error:
        raise SignInFailed("The identity provider cannot be reached.", 502) from error
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        # Authlib raises these for JSON that lacks a field, or has another shape.
        raise SignInFailed("The identity provider's reply is not OpenID Connect.", 502) from error
    finally:
        _calls.release()
