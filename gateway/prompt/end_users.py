"""End users: the people behind one key, who share its turns in a queue and are named in usage."""

import re
from contextlib import suppress
from hashlib import sha256
from urllib.parse import unquote

from gateway.errors import BadRequest
from gateway.prompt.fields import Fields, read

_FIELDS = ("user", "safety_identifier")
# An address says more to a reader than an id does. Open WebUI percent-encodes only the name.
_NAME_HEADER = b"x-openwebui-user-name"
_HEADERS = (b"x-openwebui-user-email", b"x-openwebui-user-id", _NAME_HEADER)
_MAX_LENGTH = 256  # the rest of a name is ignored
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ufeff]")


def end_user_of(fields: Fields) -> str:
    """The name that a body gives, or an empty string. It is a label, so it is never refused."""
    for field in _FIELDS:
        with suppress(BadRequest):
            given = read(fields, field, str | int)
            if given is not None and (name := _one_line(str(given))):
                return name
    return ""


def end_user_in(headers: dict[bytes, bytes]) -> str:
    """The name that Open WebUI's headers give, or an empty string."""
    for header in _HEADERS:
        if header in headers:
            text = headers[header].decode(errors="replace")
            if name := _one_line(unquote(text) if header == _NAME_HEADER else text):
                return name
    return ""


def end_user_hash(name: str, tenant_salt: str) -> int:
    """What queues call an end user. It is the same on every gateway, and 0 for nobody."""
    return int.from_bytes(sha256(f"{tenant_salt}{name}".encode()).digest()[:6]) if name else 0


def _one_line(text: str) -> str:
    """As it can be typed into a filter."""
    return _CONTROL_CHARACTER.sub(" ", text[:_MAX_LENGTH]).strip()
