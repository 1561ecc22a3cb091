"""End users: the people behind one key, between whom the queues share that key's turns."""

from contextlib import suppress
from hashlib import sha256

from gateway.errors import BadRequest
from gateway.prompt.fields import Fields, read

_FIELDS = ("user", "safety_identifier")
_HEADERS = (b"x-openwebui-user-id", b"x-openwebui-user-email", b"x-openwebui-user-name")
_MAX_LENGTH = 256  # the rest of a name is ignored


def end_user_of(fields: Fields) -> str:
    """The name that a body gives, or an empty string. It is a label, so it is never refused."""
    for field in _FIELDS:
        with suppress(BadRequest):
            name = read(fields, field, str | int)
            if name not in (None, ""):
                return str(name)[:_MAX_LENGTH]
    return ""


def end_user_hash(named_in_body: str, headers: dict[bytes, bytes], tenant_salt: str) -> int:
    """What queues call an end user. It is the same on every gateway, and 0 for nobody."""
    name = named_in_body.encode() or next(filter(None, map(headers.get, _HEADERS)), b"")
    return int.from_bytes(sha256(tenant_salt.encode() + name).digest()[:6]) if name else 0
