"""A pin's status, on each endpoint and overall."""

import time
from dataclasses import dataclass

from fleet.endpoints.status import Presence
from fleet.models import CopyState, Pin, PinCopy
from fleet.pins.copies import KEEP_WARM_SECONDS, PINS
from fleet.pins.targets import PinTargets, Target

WAITING = "waiting"
STATUSES = ("refused", "failed", "warming", "warm", "pinned", WAITING)  # worst first

MAX_WAIT_SECONDS = 50.0  # less than the minute after which proxies and clients give up
_SETTLING_SECONDS = 8.0  # for a gateway to check a new endpoint, and for one more try
_POLL_SECONDS = 0.1

_NO_ENGINE = "No engine serves this alias now. Each is warmed as it joins."
_NO_GUARANTEE = (
    f"An outside engine cannot pin, so the prefix is sent again every {KEEP_WARM_SECONDS:.0f} s. "
    "That keeps it warm, but is no guarantee."
)


@dataclass(frozen=True)
class EndpointPinStatus:
    url: str
    destination: str
    status: str
    tokens: int | None = None
    detail: str = ""
    unchecked: bool = False  # no gateway has said yet whether the endpoint is up


@dataclass(frozen=True)
class PinStatus:
    endpoints: list[EndpointPinStatus]

    @classmethod
    def of(cls, pin: Pin, targets: PinTargets) -> "PinStatus":
        copies = {copy.endpoint: copy for copy in pin.copies.all()}
        return cls(
            [_endpoint_status(pin, each, copies.get(url)) for url, each in targets.of(pin).items()]
        )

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
        status = self.status
        match status:
            case CopyState.REFUSED | CopyState.FAILED:
                first = next(each for each in self.endpoints if each.status == status)
                return f"{first.destination} at {first.url}: {first.detail}"
            case CopyState.WARMING:
                return f"Engines that have prefilled it: {self.holding} of {len(self.endpoints)}."
            case CopyState.WARM:
                return _NO_GUARANTEE
        return _NO_ENGINE if status == WAITING else ""


def _endpoint_status(pin: Pin, target: Target, copy: PinCopy | None) -> EndpointPinStatus:
    endpoint = target.endpoint
    where = endpoint.url, endpoint.destination
    current = copy if copy and copy.terms == target.terms(pin) else None
    if not endpoint.up:
        return EndpointPinStatus(
            *where, WAITING, None, endpoint.detail, endpoint.state == "checking"
        )
    if current and (current.state == CopyState.PINNED or not endpoint.draining):
        return EndpointPinStatus(*where, current.state, current.tokens, current.detail)
    if endpoint.draining:
        return EndpointPinStatus(*where, WAITING, detail="It is being drained.")
    return EndpointPinStatus(*where, CopyState.WARMING)


def wait_until_warm(pin_id: int) -> PinStatus:
    """Waits until every healthy engine has answered, one has refused, or the wait times out."""
    began = time.monotonic()
    while pin := PINS.filter(pk=pin_id).first():
        presence = Presence.now()
        pin_status, waited = PinStatus.of(pin, PinTargets(presence)), time.monotonic() - began
        warming = any(each.status == CopyState.WARMING for each in pin_status.endpoints)
        unsettled = presence.gateways and any(
            each.unchecked or each.status == CopyState.FAILED for each in pin_status.endpoints
        )
        timeout = MAX_WAIT_SECONDS if warming else _SETTLING_SECONDS if unsettled else 0.0
        if pin_status.status == CopyState.REFUSED or waited >= timeout:
            return pin_status
        time.sleep(_POLL_SECONDS)
    return PinStatus([])
