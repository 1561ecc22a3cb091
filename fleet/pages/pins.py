"""The pages of pins: the list with each one's status, and the form that makes one."""

import json
from collections.abc import Sequence
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from rest_framework.serializers import Serializer

from fleet.endpoints.status import Presence
from fleet.models import CopyState, ModelAlias, Pin
from fleet.models.keys import DEFAULT_TENANT
from fleet.pages.editor import Editor, announce
from fleet.pages.forms import Input
from fleet.pages.listing import names, page_of, tenant_names
from fleet.pins.copies import PINS
from fleet.pins.status import PinStatus
from fleet.pins.targets import PinTargets
from fleet.serializers.pins import PinSerializer, Refused

_NAME = Input(
    "name", "Name", "To know it by: the prompt is not shown again.", placeholder="Support prompt"
)
_LIFETIME = Input(
    "ttl_seconds", "Lifetime", "In seconds, from saving.", "number", "Until deleted", nullable=True
)


def index(request: HttpRequest) -> HttpResponse:
    page = page_of(request, PINS.prefetch_related("copies").order_by("-id"))
    targets = PinTargets(Presence.now())
    rows = [(pin, PinStatus.of(pin, targets)) for pin in page]
    return render(request, "pins/index.html", {"section": "pins", "page": page, "rows": rows})


class PinEditor(Editor):
    noun = "pin"
    section = "pins"
    objects = PINS
    serializer = PinSerializer
    template = "pins/form.html"
    removal_effect = "Its text is erased, and engines may evict the prefix like any other."

    def inputs(self, target: Pin | None) -> Sequence[Input]:
        if target:
            return [_NAME, _LIFETIME]
        return [
            _NAME,
            Input(
                "model_alias",
                "Model alias",
                kind="select",
                required=True,
                choices={name: name for name in names(ModelAlias)} or {"": "No alias yet"},
            ),
            Input(
                "tenant",
                "Tenant",
                "Only its keys reuse the pin, as far as their skills allow.",
                placeholder=DEFAULT_TENANT,
                suggestions=tenant_names(),
            ),
            Input(
                "messages",
                "Prompt",
                "A system prompt exactly as clients send it, or a JSON list of messages.",
                "prose",
                required=True,
            ),
            Input("tools", "Tools", "As clients send them: a JSON list, in their order.", "prose"),
            _LIFETIME,
        ]

    def payload(self, target: Pin | None) -> dict[str, object]:
        body = super().payload(target)
        if target is None:
            body["messages"] = _messages(self.request.POST.get("messages", ""))
        if "tools" in body:
            body["tools"] = _json_or_text(str(body["tools"]))
        return body

    def context(self, target: Pin | None) -> dict[str, Any]:
        return {"pin_status": PinStatus.of(target, PinTargets(Presence.now()))} if target else {}

    def form_valid(self, target: Pin | None, serializer: Serializer[Any]) -> HttpResponse:
        if target:
            return super().form_valid(target, serializer)
        assert isinstance(serializer, PinSerializer)
        try:
            pin_status = serializer.confirm()
        except Refused as refusal:
            return self.form_invalid(None, {"messages": [refusal.detail]})
        if pin_status.status == CopyState.PINNED:
            announce(self.request, f"Pinned {pin_status.tokens or 0:,} tokens.")
        else:
            messages.info(self.request, f"Saved. {pin_status.detail}")
        return redirect(self.section)


def _messages(typed: str) -> object:
    """Reads JSON messages or a system prompt. Undoes the browser's CRLF, which clients lack."""
    text = typed.removeprefix("\ufeff").replace("\r\n", "\n")
    if "".join(text[:200].split()).startswith('[{"'):
        return _json_or_text(text)
    return [{"role": "system", "content": text}] if text.strip() else []


def _json_or_text(text: str) -> object:
    """Parses JSON. Invalid text is returned as it is, for the serializer to refuse."""
    try:
        return json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return text
