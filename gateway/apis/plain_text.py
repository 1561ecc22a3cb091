"""Shows a history item that chat has no form for as text, so that no new kind ends a session."""

import re
from collections.abc import Iterator

from gateway.apis.conversation import Json
from gateway.prompt.json_limits import joined

# These fields mean nothing to a model. Clients also move or drop them from turn to turn.
_BOOKKEEPING = re.compile(
    r"type|role|status|cache_control|signature|fingerprint|(.*_)?id|(encrypted|internal)_.*"
)
_UNLABELLED = ("text", "content", "output")
_BASE64 = re.compile(r"(data:[^,]{0,200},)?[A-Za-z0-9+/=_-]{256,}")


def as_text(item: Json) -> str:
    """The item's type and its values, a line each. Empty if it holds nothing to read."""
    lines = joined("\n", [*_lines("", item)])
    kind = item.get("type") or item.get("role")
    return f"[{kind}]\n{lines}" if lines and isinstance(kind, str) else lines


def is_opaque(text: str) -> bool:
    """Whether a text is encrypted or binary data."""
    return bool(_BASE64.fullmatch(text))


def _lines(label: str, value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for name, inner in value.items():
            if not _BOOKKEEPING.fullmatch(name):
                yield from _lines("" if name in _UNLABELLED else f"{name}: ", inner)
    elif isinstance(value, list):
        if all(isinstance(inner, int | float) for inner in value):
            yield from [f"{label}{value}"] if value else ()
            return
        for number, inner in enumerate(value):
            yield from _lines("" if number else label, inner)
    elif value not in (None, "") and not (isinstance(value, str) and is_opaque(value)):
        yield f"{label}{value}"
