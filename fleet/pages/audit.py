"""The audit log's page."""

import json
from dataclasses import dataclass
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from fleet.models import AuditEntry
from fleet.pages.listing import page_of
from fleet.serializers.audit import AuditFilter, matching


@dataclass(frozen=True)
class Row:
    entry: AuditEntry

    @property
    def kind(self) -> str:
        return _words(self.entry.kind)

    @property
    def fields(self) -> list[tuple[str, str, str]]:
        """Each changed field, with its values before and after."""
        before, after = self.entry.before or {}, self.entry.after or {}
        return [(name, _text(before.get(name)), _text(after.get(name))) for name in before | after]


def _words(kind: str) -> str:
    return kind.replace("_", " ").replace("api", "API")


def _text(value: Any) -> str:
    if value in (None, "", [], {}):
        return "none"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def index(request: HttpRequest) -> HttpResponse:
    asked = AuditFilter(data=request.GET)
    found = matching(asked.validated_data) if asked.is_valid() else AuditEntry.objects.none()
    page = page_of(request, found.order_by("-id"))
    logged = AuditEntry.objects.values_list("kind", "user").distinct()
    context = {
        "section": "audit",
        "page": page,
        "rows": map(Row, page),
        "kinds": {kind: _words(kind) for kind, _ in sorted(logged)},
        "users": sorted({user for _, user in logged if user}),
    }
    return render(request, "people/audit.html", context)
