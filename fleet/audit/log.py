"""Writes changes to the audit log, attributed to the current request's user."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict
from datetime import timedelta

from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.utils import timezone

from fleet.access.browser_policy import View
from fleet.audit.changes import Change, differences
from fleet.audit.snapshot import snapshot
from fleet.models import AuditEntry

RETENTION = timedelta(days=365)
MAX_ENTRIES = 100_000

_request: ContextVar[HttpRequest | None] = ContextVar("request", default=None)
_auditing = ContextVar("watching", default=False)


def audit_middleware(get_response: View) -> View:
    def middleware(request: HttpRequest) -> HttpResponse:
        earlier = _request.set(request)
        try:
            return get_response(request)
        finally:
            _request.reset(earlier)

    return middleware


@contextmanager
def audited(keys: Q) -> Iterator[list[Change]]:
    """Logs what the block changes. The list is filled at the end of the outermost such block."""
    changes: list[Change] = []
    if _auditing.get():
        yield changes
        return
    before = snapshot(keys)
    earlier = _auditing.set(True)
    try:
        yield changes
    finally:
        _auditing.reset(earlier)
    changes += differences(before, snapshot(keys))
    record(*changes)


def record(*changes: Change) -> None:
    """Logs changes. Call it directly only for actions that `audited` cannot see, like a flush."""
    if not changes:
        return
    now, caller = timezone.now(), _caller()
    entries = AuditEntry.objects
    entries.bulk_create(AuditEntry(at=now, **caller, **asdict(change)) for change in changes)
    entries.filter(at__lt=now - RETENTION).delete()
    entries.filter(id__in=entries.order_by("-id").values("id")[MAX_ENTRIES:]).delete()


def _caller() -> dict[str, str]:
    request = _request.get()
    if request is None:
        return {"via": "command"}
    if not request.user.is_authenticated:
        return {"via": "sso"}  # only a single sign-on changes anything without a login
    token = getattr(request, "auth", None)  # REST framework sets it, and `user`
    via = "api" if token else "console"
    return {"user": request.user.get_username(), "token": token.name if token else "", "via": via}
