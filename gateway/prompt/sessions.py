"""Sessions: a client's name for a conversation, whose path ACE engines hold between turns."""

import re
from contextlib import suppress
from hashlib import sha256

from msgspec import Struct

from gateway.errors import BadRequest
from gateway.prompt.fields import Fields, read

IDLE_SECONDS = 600.0  # each turn starts it anew
MAX_ID_LENGTH = 1024

_FIELDS = ("session_id", "prompt_cache_key")
# Claude Code has written its `metadata.user_id` both as JSON and as user_…_session_ID.
_IN_USER_ID = re.compile(r'(?:"session_id":\s?"|_session_)([\w-]{1,128})')


class _Metadata(Struct):
    user_id: str = ""


def session_of(fields: Fields) -> str:
    """The session id that a body gives, or an empty string."""
    for name in _FIELDS:
        if name in fields and (found := read(fields, name, str | int)) not in (None, ""):
            return checked(str(found), name)
    return ""


def session_in_metadata(fields: Fields) -> str:
    """Anthropic's API has no session field. A plain `user_id` names a person, not a session."""
    with suppress(BadRequest):
        metadata = read(fields, "metadata", _Metadata)
        if metadata and (found := _IN_USER_ID.search(metadata.user_id[:MAX_ID_LENGTH])):
            return found[1]
    return ""


def checked(session: str, name: str) -> str:
    if not 0 < len(session) <= MAX_ID_LENGTH:
        raise BadRequest(f"`{name}` has from 1 to {MAX_ID_LENGTH:,} characters.", name)
    return session


def hold_name(tenant_salt: str, session: str) -> str:
    """What engines call the session. No other tenant's id leads to it."""
    return sha256(f"{tenant_salt}:session:{session}".encode()).hexdigest()[:32]
