"""Keeps an engine's credentials out of what that engine says, before a client or a log sees it."""

import re
from collections.abc import Iterable

# A shorter key may be a word, such as vLLM's customary EMPTY, which a model may well write.
UNMISTAKABLE_LENGTH = 16

_MASK = b"***"
_SECRET_NAME = re.compile("key|token|secret|sig|pass|pwd|code|auth|cred|cookie|jwt", re.IGNORECASE)


def is_secret(name: str, value: str) -> bool:
    """Whether a query parameter may be a credential: by its name, or else by its length."""
    is_long = len(value) >= UNMISTAKABLE_LENGTH and not name.lower().endswith("version")
    return is_long or names_a_secret(name)


def names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


class Redaction:
    def __init__(self, *credentials: str, private: Iterable[str] = ()) -> None:
        """A model may have reason to write a `private` value, so only errors go without those."""
        self._literals = [each.encode() for each in credentials if len(each) >= UNMISTAKABLE_LENGTH]
        values = sorted(filter(None, {*credentials, *private}), key=len, reverse=True)
        spellings = "|".join("".join(map(_spellings, value)) for value in values)
        self._spelled = re.compile(spellings.encode()) if values else None

    def of_error(self, body: bytes) -> bytes:
        return self._spelled.sub(_MASK, body) if self._spelled else body

    def of_reply(self, body: bytes) -> bytes:
        """A whole reply, or whole events. Some engines put an error into either, under a 200."""
        if self._spelled and (b'"error"' in body or b"error:" in body[:16]):
            return self.of_error(body)
        for literal in self._literals:
            body = body.replace(literal, _MASK)
        return body


def _spellings(character: str) -> str:
    """As it is, or escaped for a URL or for JSON, which may itself be quoted in JSON."""
    if character.isalnum():
        return character
    code = f"(?i:{ord(character):02x})"
    return rf"(?:\\{{1,4}}u00{code}|%{code}|\\{{0,7}}{re.escape(character)})"
