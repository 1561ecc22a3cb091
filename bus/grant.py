"""A short-lived signed stand-in for a dev key, with which control calls a gateway."""

import base64

from msgspec import Struct, structs

from bus.catalog import DevKey, Tenant
from bus.codec import Codec
from bus.engine import Hold
from bus.secret import Secret

GRANT_PREFIX = "ace-grant."
# The fleet's own requests are known by their ids, which only a gateway chooses.
WARM_UP_PREFIX = "warm_"  # the request pins or warms a prefix
COMPARISON_PREFIX = "copy_"  # the request repeats a turn of the playground, with no cache
LIFETIME_SECONDS = 60  # a request must begin within it, by the gateway's clock

_TOPIC = "grant"


class Grant(Struct, frozen=True):
    key: DevKey  # whose tenant, skills, rules and limits apply
    expires_at: float
    endpoint: str = ""  # the request goes to this URL or nowhere
    pin: Hold | None = None  # the request pins or warms its prompt, and is not counted as usage
    comparison: bool = False  # the request is logged under no key, and is not counted as usage
    tenant: Tenant | None = None  # for a tenant that may be too new for the gateway's catalog

    @property
    def id_prefix(self) -> str:
        return WARM_UP_PREFIX if self.pin else COMPARISON_PREFIX if self.comparison else "req_"


def is_internal(request_id: str) -> bool:
    """Whether the fleet sent this request for its own ends. No figure or advice counts it."""
    return request_id.startswith((WARM_UP_PREFIX, COMPARISON_PREFIX))


class Grants:
    def __init__(self, secret: Secret) -> None:
        self._codec = Codec(secret)

    def issue(
        self,
        key: DevKey,
        now: float,
        endpoint: str = "",
        pin: Hold | None = None,
        *,
        comparison: bool = False,
        tenant: Tenant | None = None,
    ) -> str:
        expires_at = min(now + LIFETIME_SECONDS, key.expires_at or float("inf"))
        grant = Grant(
            structs.replace(key, digest=""), expires_at, endpoint, pin, comparison, tenant
        )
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
