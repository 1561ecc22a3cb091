"""The wire form of a message: a format byte, a signature, then msgpack."""

import hmac
import logging
from typing import Any, TypeVar

import msgspec

from bus.secret import Secret

T = TypeVar("T")

FORMAT = b"\x01"
_HEADER_BYTES = len(FORMAT) + 32

log = logging.getLogger(__name__)


class Codec:
    """Signs what it encodes, and ignores what another secret signed or another topic carried."""

    def __init__(self, secret: Secret) -> None:
        self._key = secret.derive("bus")
        self.rejected = 0

    def encode(self, topic: str, message: object) -> bytes:
        payload = msgspec.msgpack.encode(message)
        return self._header(topic, payload) + payload

    def decode(self, topic: str, raw: bytes, schema: type[T] | Any) -> T | None:
        """Returns None, and counts it, for a message that is forged or does not fit `schema`."""
        payload = raw[_HEADER_BYTES:]
        if not hmac.compare_digest(raw[:_HEADER_BYTES], self._header(topic, payload)):
            self._reject(topic, "it was not signed with this ACE_SECRET_KEY")
            return None
        try:
            return msgspec.msgpack.decode(payload, type=schema)
        except msgspec.DecodeError as error:
            self._reject(topic, str(error))
            return None

    def _header(self, topic: str, payload: bytes) -> bytes:
        return FORMAT + hmac.digest(self._key, topic.encode() + b"\0" + payload, "sha256")

    def _reject(self, topic: str, reason: str) -> None:
        self.rejected += 1
        if self.rejected.bit_count() == 1:  # the 1st, 2nd, 4th…: a flood cannot fill the log
            log.warning("Ignored a message on %s (%d so far): %s", topic, self.rejected, reason)
