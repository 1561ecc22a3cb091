"""The pages of pins: the list with each one's status, and the form that makes one."""

import json
import re
from collections.abc import Sequence
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render

from fleet.endpoints.status import Presence
from fleet.models import CopyState, ModelAlias, Pin, Tenant
from fleet.models.tenants import DEFAULT_TENANT
from fleet.pages.editor import Editor, announce
from fleet.pages.forms import Form, Input
from fleet.pages.listing import choices, page_of
from fleet.pins.copies import PINS
from fleet.pins.status import PinStatus
from fleet.pins.targets import PinTargets
from fleet.serializers.fields import Strict
from fleet.serializers.pins import PinSerializer

_NAME = Input(
    "name", "Name", "To know it by: the prompt is not shown again.", placeholder="Support prompt"
)
_LIFETIME = Input(
    "ttl_seconds", "Lifetime", "In seconds, from when it is set.", "number", "Until deleted"
)
_RENEW = Input("renew", "Renew", "Counts the same time again, from now.", "checkbox")
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*\{\s*"|\{\s*"(role|messages)"\s*:)')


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
            return [_NAME, _LIFETIME, *([_RENEW] if target.ttl_seconds else [])]
        return [
            _NAME,
            Input(
                "model_alias",
                "Model alias",
                kind="select",
                required=True,
                choices=choices(ModelAlias) or {"": "No alias yet"},
            ),
            Input(
                "tenant",
                "Tenant",
                "Only its keys reuse the pin, as far as their skills allow.",
                "select",
                choices={DEFAULT_TENANT: DEFAULT_TENANT} | choices(Tenant),
            ),
            Input(
                "messages",
                "Prompt",
                "A system prompt exactly as clients send it, or messages as JSON.",
                "prose",
                required=True,
            ),
            Input("tools", "Tools", "As clients send them: a JSON list, in their order.", "prose"),
            _LIFETIME,
        ]

    def payload(self, target: Pin | None, form: Form) -> dict[str, object]:
        body = super().payload(target, form)
        if target:
            return ({"ttl_seconds": target.ttl_seconds} if body.pop("renew", None) else {}) | body
        if "tools" in body:
            body["tools"] = _as_list(_json_or_text(str(body["tools"])))
        prompt = _prompt(str(body.pop("messages")).removeprefix("\ufeff"))
        return prompt | body

    def context(self, target: Pin | None) -> dict[str, Any]:
        return {"pin_status": PinStatus.of(target, PinTargets(Presence.now()))} if target else {}

    def saved(self, target: Pin | None, serializer: Strict) -> HttpResponse:
        if target:
            return super().saved(target, serializer)
        assert isinstance(serializer, PinSerializer)
        pin_status = serializer.confirm()
        if pin_status.status == CopyState.PINNED:
            announce(self.request, f"Pinned {pin_status.tokens or 0:,} tokens.")
        else:
            messages.info(self.request, f"Saved. {pin_status.detail}")
        return redirect(self.section)


def _prompt(text: str) -> dict[str, object]:
    """Reads a system prompt, or as JSON a message, a list of them, or a whole chat request."""
    parsed = _json_or_text(text)
    if isinstance(parsed, dict) and "messages" in parsed:
        return {name: parsed[name] for name in ("messages", "tools") if name in parsed}
    is_message = isinstance(parsed, dict) and {"role", "content"} <= parsed.keys()
    if is_message or _LOOKS_LIKE_JSON.match(text):
        return {"messages": _as_list(parsed)}
    return {"messages": [{"role": "system", "content": text}] if text else []}


def _as_list(parsed: object) -> object:
    return [parsed] if isinstance(parsed, dict) else parsed


def _json_or_text(text: str) -> object:
    """Parses JSON. Invalid text is returned as it is, for the serializer to refuse."""
    try:
        return json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return text
