"""The wire form of a message: its format's number, a signature over all of it, then msgpack.

A new field with a default needs no new format: readers skip the fields that they do not know.
Raise FORMAT for a change that an older reader would misread. The envelope itself never changes.
"""

import hmac
import logging
from collections import Counter
from typing import Any, Literal, TypeVar

import msgspec

from bus.secret import Secret

T = TypeVar("T")
Reason = Literal["unsigned", "newer_format", "malformed"]

FORMAT = 1
_HEADER_BYTES = 1 + 32

ignored: Counter[Reason] = Counter()  # messages that this process ignored, by reason

log = logging.getLogger(__name__)


class Codec:
    """Signs what it encodes, and ignores what another secret signed or another topic carried."""

    def __init__(self, secret: Secret, counts: Counter[Reason] | None = None) -> None:
        self._key = secret.derive("bus")
        self.ignored: Counter[Reason] = Counter() if counts is None else counts

    def encode(self, topic: str, message: object) -> bytes:
        payload = msgspec.msgpack.encode(message)
        return self._header(FORMAT, topic, payload) + payload

    def decode(self, topic: str, raw: bytes, schema: type[T] | Any) -> T | None:
        """Returns None, and counts it, for what is forged, too new, or unlike `schema`."""
        if not self._is_signed(topic, raw):
            self._ignore(topic, "unsigned", "it was not signed with this ACE_SECRET_KEY")
        elif raw[0] > FORMAT:
            self._ignore(topic, "newer_format", f"it has format {raw[0]}; upgrade this process")
        else:
            try:
                return msgspec.msgpack.decode(raw[_HEADER_BYTES:], type=schema)
            except msgspec.DecodeError as error:
                self._ignore(topic, "malformed", str(error))
        return None

    def is_too_new(self, topic: str, raw: bytes) -> bool:
        """Whether a later release of this fleet wrote it, in a format that this one cannot read."""
        return bool(raw) and raw[0] > FORMAT and self._is_signed(topic, raw)

    def _is_signed(self, topic: str, raw: bytes) -> bool:
        header, payload = raw[:_HEADER_BYTES], raw[_HEADER_BYTES:]
        return bool(raw) and hmac.compare_digest(header, self._header(raw[0], topic, payload))

    def _header(self, version: int, topic: str, payload: bytes) -> bytes:
        signed = b"%c%s\0%s" % (version, topic.encode(), payload)
        return bytes([version]) + hmac.digest(self._key, signed, "sha256")

    def _ignore(self, topic: str, reason: Reason, detail: str) -> None:
        self.ignored[reason] += 1
        count = self.ignored[reason]
        if count.bit_count() == 1:  # the 1st, 2nd, 4th…: a flood cannot fill the log
            log.warning("Ignored a message on %s (%d so far): %s", topic, count, detail)
