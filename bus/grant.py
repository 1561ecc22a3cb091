"""A short-lived signed stand-in for a dev key, with which control calls a gateway."""

import base64

from msgspec import Struct, structs

from bus.catalog import DevKey
from bus.codec import Codec
from bus.engine import Hold
from bus.secret import Secret

GRANT_PREFIX = "ace-grant."
WARM_UP_PREFIX = "warm_"  # of the id of a request that has a pin
LIFETIME_SECONDS = 60  # a request must begin within it, by the gateway's clock

_TOPIC = "grant"


class Grant(Struct, frozen=True):
    key: DevKey  # whose tenant, skills, rules and limits apply
    expires_at: float
    endpoint: str = ""  # the request goes to this URL or nowhere
    pin: Hold | None = None  # the request pins or warms its prompt, and is not counted as usage


class Grants:
    def __init__(self, secret: Secret) -> None:
        self._codec = Codec(secret)

    def issue(self, key: DevKey, now: float, endpoint: str = "", pin: Hold | None = None) -> str:
        expires_at = min(now + LIFETIME_SECONDS, key.expires_at or float("inf"))
        grant = Grant(structs.replace(key, digest=""), expires_at, endpoint, pin)
        signed = self._codec.encode(_TOPIC, grant)
        return GRANT_PREFIX + base64.urlsafe_b64encode(signed).decode()

    def redeem(self, credential: str, now: float) -> Grant | None:
        """The grant, or None if it is damaged, expired, or signed with another secret."""
        try:
            signed = base64.urlsafe_b64decode(credential.removeprefix(GRANT_PREFIX))
        except ValueError:
            return None
        grant = self._codec.decode(_TOPIC, signed, Grant)
        return grant if grant and now < grant.expires_at else None
