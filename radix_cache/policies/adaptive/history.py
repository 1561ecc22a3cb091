"""Recent prompts, evicted or not, by fingerprint: their features, and when each was reused."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import pairwise
from math import log2, prod
from operator import mul
from typing import NamedTuple
from zlib import crc32

import numpy as np

from radix_cache.keys import WIDTH, Prefix
from radix_cache.policies.base import Visit

HISTORY_SIZE = 1 << 15  # intervals; dropping older ones lets the estimates follow the traffic
PROBES = 8  # a probe is a depth that is fingerprinted; each is an eighth deeper than the last
PROBE_OFFSETS = (0, 1, 2, 4, 8, 16, 32)  # the probes recorded, past the last one seen before


def _probe_depths() -> list[int]:
    depths = [1]
    while depths[-1] < 1 << 32:
        depths.append(depths[-1] + max(1, depths[-1] // PROBES))
    return depths


DEPTHS = _probe_depths()


class Features(NamedTuple):
    """What is known of a prefix when its request ends, each on a scale of powers of two."""

    turns: int = 0  # how often it has been reused
    log_gap: int = 0  # its usual time between uses
    added: int = 0  # how much was new; 0 for a shared head; doubled, and odd if it was reused
    reply: int = 0  # the reply's length


LEVELS = Features(turns=6, log_gap=16, added=40, reply=16)
STRIDES = [prod(LEVELS[after:]) for after in range(1, len(LEVELS) + 1)]


@dataclass(slots=True)
class ReuseInterval:
    """The time from the end of one request until the next request for the same prefix."""

    start: float
    length: int = 0
    kind: Features = field(default_factory=Features)
    turns: int = 0
    log_gap: float = 0.0  # a running mean of log2(1 + seconds between uses)
    visit: int = 0  # the number of the visit that began this interval
    number: int = 0
    fingerprint: int = 0


Part = tuple[int, ReuseInterval | None]  # where it ends, and the interval that it continues
ROW = np.dtype([("start", float), ("end", float), ("size", float), ("kind", int)])


class History:
    def __init__(self) -> None:
        self.visits = 0
        self._count = 0
        self._open: dict[int, ReuseInterval] = {}  # by fingerprint
        self._seen: tuple[set[int], set[int]] = (set(), set())  # the newer set, and the older
        self._ring: dict[int, ReuseInterval] = {}
        self._table = np.zeros(HISTORY_SIZE, ROW)

    def table(self) -> np.ndarray:
        """A row for each interval: `start`, `end` (infinite while open), `size`, and its
        `kind` as a flat index into LEVELS."""
        return self._table[: self._count]

    def record(self, visit: Visit, length: int, now: float) -> list[ReuseInterval]:
        """Close the intervals that a visit reuses, and open its own: one for each part of its
        path that may be reused without the rest. They are listed from the root down."""
        self.visits += 1
        prompt = max(1, min(length, visit.prompt_length))
        fingerprints = _fingerprints(visit.prefix, prompt)
        found = [interval for each in fingerprints if (interval := self._open.pop(each, None))]
        for interval in found:
            self._table["end"][interval.number % HISTORY_SIZE] = visit.arrived
        # Of what was sent before, the cache or a probe proves `shared`; `known` is a best guess.
        shared = min(prompt, max(visit.cached, self._deepest_seen(fingerprints)))
        known = min(prompt, max(shared, found[-1].length if found else 0))

        intervals: list[ReuseInterval] = []
        for probe, (end, before) in _parts(found, shared, known, prompt):
            interval = ReuseInterval(now, length if end == prompt else end, visit=self.visits)
            if before:
                gap = log2(1 + max(0.0, visit.arrived - before.start))
                interval.turns = before.turns + 1
                interval.log_gap = (gap + before.log_gap) / 2 if before.turns else gap
            interval.kind = _kind(
                interval, prompt - known if end == prompt else None, visit.reply_length
            )
            size = interval.length - (intervals[-1].length if intervals else 0)
            self._append(interval, fingerprints[probe], size)
            intervals.append(interval)
        return intervals

    def _deepest_seen(self, fingerprints: list[int]) -> int:
        """The depth of the last probe seen before. A few probes past it are recorded, so
        that a shared head is found even if it is always evicted before it is used again."""
        newer, older = self._seen
        seen = newer.intersection(fingerprints) | older.intersection(fingerprints)
        last = bisect_right(fingerprints, max(seen)) - 1 if seen else -1
        newer.update(
            fingerprints[last + step]
            for step in PROBE_OFFSETS
            if 0 <= last + step < len(fingerprints)
        )
        if len(newer) > 2 * HISTORY_SIZE:
            self._seen = set(), newer
        return DEPTHS[last] if seen else 0

    def _append(self, interval: ReuseInterval, fingerprint: int, size: int) -> None:
        interval.number, interval.fingerprint = self._count, fingerprint
        row = self._count % HISTORY_SIZE
        if (old := self._ring.get(row)) and self._open.get(old.fingerprint) is old:
            del self._open[old.fingerprint]
        self._ring[row] = self._open[fingerprint] = interval
        self._seen[0].add(fingerprint)
        self._table[row] = (interval.start, np.inf, size, sum(map(mul, interval.kind, STRIDES)))
        self._count += 1


def _fingerprints(prefix: Prefix, length: int) -> list[int]:
    """A running checksum at each probe. A collision costs a little accuracy, never a wrong hit."""
    packed = memoryview(prefix.packed)
    checksum = crc32(prefix.namespace.encode(errors="surrogatepass"))
    fingerprints, start = [], 0
    for depth in DEPTHS[: bisect_right(DEPTHS, length)]:
        checksum = crc32(packed[start * WIDTH : depth * WIDTH], checksum)
        fingerprints.append(depth << 32 | checksum)
        start = depth
    return fingerprints


def _parts(
    found: list[ReuseInterval], shared: int, known: int, prompt: int
) -> list[tuple[int, Part]]:
    """A prompt's parts by probe, from the root down. Parts that one probe stands for are one."""
    last = found[-1] if found else None
    # A head that was last used apart from the rest is shared, as a system prompt is.
    heads = [head for head, rest in pairwise(found) if head.visit != rest.visit]
    parts: dict[int, Part] = {
        _probe(head.length): (head.length, head) for head in heads if head.length < shared
    }
    if shared:
        parts[_probe(known)] = (shared, last)
    # A prompt that is mostly new does not count as a reuse, whatever it begins with.
    parts[_probe(prompt)] = (prompt, last if 2 * known >= prompt else None)
    return sorted(parts.items())


def _probe(length: int) -> int:
    """The probe that stands for a prefix: short of its end, which a next turn often rewrites."""
    return max(0, bisect_right(DEPTHS, length * (PROBES - 1) // PROBES) - 1)


def _kind(interval: ReuseInterval, added: int | None, reply_length: int) -> Features:
    reused = interval.turns > 0
    newness = 0 if added is None else min((1 + added).bit_length(), LEVELS.added // 2 - 1)
    return Features(
        turns=min((1 + interval.turns).bit_length(), LEVELS.turns) - 1,
        log_gap=min(int(interval.log_gap) + reused, LEVELS.log_gap - 1),
        added=2 * newness + reused,
        reply=min(reply_length.bit_length(), LEVELS.reply - 1),
    )
