"""What the observer knows, and how it is kept in SQL for control's next start.

It holds hashes, counts and times, never text. Every part of it has a size limit.
"""

import logging
import time

import msgspec
from msgspec import Struct, field

from bus.link import Link
from bus.topics import MISS_EVIDENCE
from fleet.live.hit_counts import HitCounts
from fleet.live.thrash import ThrashDetector
from fleet.misses.history import History
from fleet.models import RequestRecord, SavedState

_NAME = "observer"

log = logging.getLogger(__name__)


class Memory(Struct):
    history: History = field(default_factory=History)
    hit_counts: HitCounts = field(default_factory=HitCounts)
    thrash: ThrashDetector = field(default_factory=ThrashDetector)
    saved_at: float = 0.0
    complete: bool = False  # no request came after it was saved, since control then stopped

    def packed(self, *, complete: bool) -> bytes:
        self.saved_at, self.complete = time.time(), complete
        return msgspec.msgpack.encode(self)

    async def resume(self, link: Link) -> None:
        """Notes what was missed since the save. Raises BusError."""
        history, now = self.history, time.time()
        self.hit_counts.counted_until = min(self.saved_at, now)
        if await link.has_entry(MISS_EVIDENCE, history.last_entry):
            return  # Redis still has all that came after it
        history.last_entry = b""
        history.caches.index_began_at = now
        if not self.complete or await link.length(MISS_EVIDENCE) >= MISS_EVIDENCE.max_entries:
            history.unknown_before = now


def save(packed: bytes) -> None:
    state = SavedState(name=_NAME, data=packed)
    SavedState.objects.bulk_create(
        [state], update_conflicts=True, unique_fields=["name"], update_fields=["data"]
    )


def load() -> Memory:
    packed = SavedState.objects.filter(name=_NAME).values_list("data", flat=True).first()
    try:
        if packed:
            return msgspec.msgpack.decode(packed, type=Memory)
    except msgspec.DecodeError as error:
        log.warning("The saved history of prompts is unreadable, so it begins anew: %s", error)
    return Memory(complete=not RequestRecord.objects.exists())
