"""Keeps an engine's key out of what that engine says, before a client or a log sees it."""

import re

# A shorter key may be a word, such as vLLM's customary EMPTY, which a model may well write.
UNMISTAKABLE_LENGTH = 16

_MASK = b"***"


class Redaction:
    def __init__(self, credential: str) -> None:
        self._literal = credential.encode() if len(credential) >= UNMISTAKABLE_LENGTH else b""
        spellings = "".join(map(_spellings, credential))
        self._spelled = re.compile(spellings.encode()) if credential else None

    def of_error(self, body: bytes) -> bytes:
        return self._spelled.sub(_MASK, body) if self._spelled else body

    def of_reply(self, body: bytes) -> bytes:
        """A whole reply, or whole events. Some engines put an error into either, under a 200."""
        if self._spelled and (b'"error"' in body or b"error:" in body[:16]):
            return self.of_error(body)
        return body.replace(self._literal, _MASK) if self._literal else body


def _spellings(character: str) -> str:
    """As it is, or escaped for a URL or for JSON, which may itself be quoted in JSON."""
    if character.isalnum():
        return character
    code = f"(?i:{ord(character):02x})"
    return rf"(?:\\{{1,4}}u00{code}|%{code}|\\{{0,7}}{re.escape(character)})"
