"""How a pin is doing, on each endpoint and as a whole."""

import time
from dataclasses import dataclass

from fleet.endpoints.status import Presence
from fleet.models import CopyState, Pin, PinCopy
from fleet.pins.copies import KEEP_WARM_SECONDS, PINS
from fleet.pins.targets import Reach, Target

WAITING = "waiting"
STATUSES = ("refused", "failed", "warming", "warm", "pinned", WAITING)  # the first that any has

PATIENCE_SECONDS = 50.0  # less than the minute after which proxies and clients give up
_SETTLING_SECONDS = 8.0  # for a gateway to check a new endpoint, and for one more try
_POLL_SECONDS = 0.1

_NO_ENGINE = "No engine serves this alias now. Each is warmed as it joins."
_NO_GUARANTEE = (
    f"An outside engine cannot pin, so the prefix is sent again every {KEEP_WARM_SECONDS:.0f} s. "
    "That keeps it warm, but is no guarantee."
)


@dataclass(frozen=True)
class Held:
    url: str
    destination: str
    status: str
    tokens: int | None = None
    detail: str = ""
    unchecked: bool = False  # no gateway has said yet whether the endpoint is up


@dataclass(frozen=True)
class Standing:
    endpoints: list[Held]

    @classmethod
    def of(cls, pin: Pin, reach: Reach) -> "Standing":
        copies = {copy.endpoint: copy for copy in pin.copies.all()}
        return cls([_held(pin, each, copies.get(url)) for url, each in reach.targets(pin).items()])

    @property
    def status(self) -> str:
        return min((each.status for each in self.endpoints), key=STATUSES.index, default=WAITING)

    @property
    def guaranteed(self) -> bool:
        return self.status == CopyState.PINNED

    @property
    def tokens(self) -> int | None:
        return max((each.tokens for each in self.endpoints if each.tokens), default=None)

    @property
    def holding(self) -> int:
        return sum(each.status in (CopyState.PINNED, CopyState.WARM) for each in self.endpoints)

    @property
    def detail(self) -> str:
        match status := self.status:
            case CopyState.REFUSED | CopyState.FAILED:
                first = next(each for each in self.endpoints if each.status == status)
                return f"{first.destination} at {first.url}: {first.detail}"
            case CopyState.WARMING:
                return f"Engines that have prefilled it: {self.holding} of {len(self.endpoints)}."
            case CopyState.WARM:
                return _NO_GUARANTEE
        return _NO_ENGINE if status == WAITING else ""


def _held(pin: Pin, target: Target, copy: PinCopy | None) -> Held:
    endpoint = target.endpoint
    where = endpoint.url, endpoint.destination
    current = copy if copy and copy.terms == target.terms(pin) else None
    if not endpoint.healthy:
        return Held(*where, WAITING, None, endpoint.detail, endpoint.state == "checking")
    if current and (current.state == CopyState.PINNED or not endpoint.draining):
        return Held(*where, current.state, current.tokens, current.detail)
    if endpoint.draining:
        return Held(*where, WAITING, detail="It is being drained.")
    return Held(*where, CopyState.WARMING)


def once_warmed(pin_id: int) -> Standing:
    """Waits until every engine that is up has answered, one has refused, or patience ends."""
    began = time.monotonic()
    while pin := PINS.filter(pk=pin_id).first():
        presence = Presence.now()
        standing, waited = Standing.of(pin, Reach(presence)), time.monotonic() - began
        warming = any(each.status == CopyState.WARMING for each in standing.endpoints)
        unsettled = presence.gateways and any(
            each.unchecked or each.status == CopyState.FAILED for each in standing.endpoints
        )
        patience = PATIENCE_SECONDS if warming else _SETTLING_SECONDS if unsettled else 0.0
        if standing.status == CopyState.REFUSED or waited >= patience:
            return standing
        time.sleep(_POLL_SECONDS)
    return Standing([])
