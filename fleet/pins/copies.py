"""Tracks each pin on each endpoint: which warm-ups are due, and which holds to release."""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from django.utils import timezone

from bus.engine import Hold
from fleet.audit.changes import Change
from fleet.audit.log import record
from fleet.deployments.placement import AbsenceTimer
from fleet.endpoints.status import Presence
from fleet.models import CopyState, Pin, PinCopy
from fleet.pins.prefix import request_body
from fleet.pins.targets import PinTargets, Target
from fleet.pins.warm_up import Outcome

KEEP_WARM_SECONDS = 30.0
RETRY_SECONDS = 3.0
REFUSED_SECONDS = 600.0  # until a refused pin is retried, unless another pin frees room first

PINS = Pin.objects.select_related("model_alias", "tenant").defer("encrypted_prefix")


Reported = Mapping[str, Collection[str]]  # the holds that ACE engines say they have, by URL


@dataclass(frozen=True)
class DueWarmUp:
    copy: int
    target: Target


def any_stored() -> bool:
    return Pin.objects.exists() or PinCopy.objects.exists()


class CopyTracker:
    """Counts an endpoint or hold as gone only after a grace period, since reports lag."""

    def __init__(self) -> None:
        self._absent_endpoints = AbsenceTimer()
        self._absent_holds = AbsenceTimer()

    def reconcile(self, presence: Presence, reported: Reported) -> dict[str, list[DueWarmUp]]:
        """Updates the PinCopy rows to match pins and endpoints. Returns due warm-ups, by URL."""
        _expire()
        targets, now = PinTargets(presence), time.time()
        self._warm_lost_again(reported, now)
        copies = {(c.pin_id, c.endpoint): c for c in PinCopy.objects.exclude(pin=None)}
        due = defaultdict(list)
        for pin in PINS.order_by("id"):
            for url, target in targets.of(pin).items():
                copy = copies.pop((pin.pk, url), None)
                if not target.endpoint.up:
                    _mark_cold(copy)
                elif not target.endpoint.draining:
                    copy = _with_terms(copy or PinCopy(pin=pin, endpoint=url), target.terms(pin))
                    if _is_due(copy, now):
                        due[url].append(DueWarmUp(copy.pk, target))
        self._orphan(list(copies.values()), targets.urls, now)
        return due

    def _warm_lost_again(self, reported: Reported, now: float) -> None:
        """Warms pins again that engines no longer report, as after a database restore."""
        pinned = PinCopy.objects.filter(state=CopyState.PINNED)
        believed = pinned.filter(endpoint__in=reported).values_list("endpoint", "hold")
        absent = [hold for url, hold in believed if hold not in reported[url]]
        if lost := self._absent_holds.lost(absent, now):
            pinned.filter(hold__in=lost).update(state=CopyState.WARMING, due_at=0.0)

    def _orphan(self, unwanted: Sequence[PinCopy], present: Collection[str], now: float) -> None:
        absent = {copy.endpoint for copy in unwanted if copy.endpoint not in present}
        spared = absent - self._absent_endpoints.lost(absent, now)
        if ended := [copy.pk for copy in unwanted if copy.endpoint not in spared]:
            PinCopy.objects.filter(pk__in=ended).update(pin=None)


def _expire() -> None:
    for pin in PINS.filter(expires_at__lte=timezone.now()):
        pin.delete()
        record(Change("expired", "pin", f"{pin.model_alias} for {pin.tenant}"))


def _with_terms(copy: PinCopy, terms: str) -> PinCopy:
    if copy.pk is None:
        copy.terms = terms
        copy.save()
    elif copy.terms != terms:
        copy.terms, copy.state, copy.detail, copy.due_at = terms, CopyState.WARMING, "", 0.0
        copy.save(update_fields=["terms", "state", "detail", "due_at"])
    return copy


def _mark_cold(copy: PinCopy | None) -> None:
    """Schedules a new warm-up, since an outside engine that is down may come back empty."""
    if copy and copy.state == CopyState.WARM:
        PinCopy.objects.filter(pk=copy.pk).update(state=CopyState.WARMING, due_at=0.0)


@dataclass(frozen=True)
class WarmUpRequest:
    hold: Hold
    body: bytes
    terms: str


def request_for(due: DueWarmUp) -> WarmUpRequest | None:
    """The request for a due warm-up, or None if the pin has since been deleted or expired."""
    copy = PinCopy.objects.select_related("pin__model_alias").filter(pk=due.copy).first()
    if copy is None or copy.pin is None:
        return None
    pin = copy.pin
    seconds = (pin.expires_at - timezone.now()).total_seconds() if pin.expires_at else None
    if seconds is not None and seconds <= 0:
        return None
    body = request_body(pin.encrypted_prefix, pin.model_alias.name)
    return WarmUpRequest(Hold(copy.hold, seconds), body, due.target.terms(pin))


def store_outcome(due: DueWarmUp, request: WarmUpRequest, outcome: Outcome) -> None:
    """Stores a warm-up's outcome, unless the engine restarted or the expiry changed meanwhile."""
    lasts = outcome.state == CopyState.PINNED and due.target.boot_id
    PinCopy.objects.filter(pk=due.copy, terms=request.terms).update(
        state=outcome.state,
        tokens=outcome.tokens,
        detail=outcome.detail,
        due_at=None if lasts else time.time() + _pause(outcome.state),
    )


def _pause(state: str) -> float:
    pauses: dict[str, float] = {CopyState.FAILED: RETRY_SECONDS, CopyState.REFUSED: REFUSED_SECONDS}
    return pauses.get(state, KEEP_WARM_SECONDS)


def _is_due(copy: PinCopy, now: float) -> bool:
    """A wait that is longer than its pause means that the clock was set back."""
    return copy.due_at is not None and not 0 < copy.due_at - now <= _pause(copy.state) + 1


def orphans() -> list[PinCopy]:
    return list(PinCopy.objects.filter(pin=None))


def unknown(reported: Reported) -> set[str]:
    """Reported holds that have no PinCopy row, as after a restore. They must be released."""
    held = {hold for holds in reported.values() for hold in holds}
    return held.difference(PinCopy.objects.values_list("hold", flat=True))


def delete_released(released: Sequence[PinCopy]) -> None:
    """Deletes released copies, and retries the refused pins that may now fit."""
    PinCopy.objects.filter(pk__in=[copy.pk for copy in released]).delete()
    freed = {copy.endpoint for copy in released if copy.state == CopyState.PINNED}
    PinCopy.objects.filter(endpoint__in=freed, state=CopyState.REFUSED).update(due_at=0.0)
