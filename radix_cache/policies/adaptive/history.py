"""Recent prompts, evicted or not, by fingerprint: what kind each was, and when it came back."""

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

REMEMBERED = 1 << 15  # stays; older ones are forgotten, which also lets the estimates drift
PROBES = 8  # each probe lies an eighth deeper than the last
STEPS = (0, 1, 2, 4, 8, 16, 32)  # which probes past the last known one are noted


def _probe_depths() -> list[int]:
    depths = [1]
    while depths[-1] < 1 << 32:
        depths.append(depths[-1] + max(1, depths[-1] // PROBES))
    return depths


DEPTHS = _probe_depths()


class Kind(NamedTuple):
    """What is known of a prefix when its request ends, each on a scale of powers of two."""

    turns: int = 0  # how often it has come back so far
    pace: int = 0  # how long it usually took
    added: int = 0  # how much was new; 0 for a shared head; doubled, and odd if it came back
    reply: int = 0


LEVELS = Kind(turns=6, pace=16, added=40, reply=16)
STRIDES = [prod(LEVELS[after:]) for after in range(1, len(LEVELS) + 1)]


@dataclass(slots=True)
class Stay:
    """A prefix's wait, from the end of one request until another asks for it."""

    start: float
    length: int = 0
    kind: Kind = field(default_factory=Kind)
    turns: int = 0
    pace: float = 0.0  # a running mean of log2(1 + seconds away)
    visit: int = 0  # stays that began together have the same
    number: int = 0
    fingerprint: int = 0


Part = tuple[int, Stay | None]  # where it ends, and the stay that it continues
ROW = np.dtype([("start", float), ("end", float), ("size", float), ("kind", int)])


class History:
    def __init__(self) -> None:
        self.visits = 0
        self._count = 0
        self._waiting: dict[int, Stay] = {}  # by fingerprint
        self._seen: tuple[set[int], set[int]] = (set(), set())  # the newer set, and the older
        self._ring: dict[int, Stay] = {}
        self._table = np.zeros(REMEMBERED, ROW)

    def table(self) -> np.ndarray:
        """A row for each stay: `start`, `end` (infinite while it waits), `size`, and its
        `kind` as a flat index into LEVELS."""
        return self._table[: self._count]

    def record(self, visit: Visit, length: int, now: float) -> list[Stay]:
        """End the stays that a visit returns to, and begin its own: one for each part of its
        path that may come back without the rest. They are listed from the root down."""
        self.visits += 1
        prompt = max(1, min(length, visit.prompt_length))
        fingerprints = _fingerprints(visit.prefix, prompt)
        found = [stay for each in fingerprints if (stay := self._waiting.pop(each, None))]
        for stay in found:
            self._table["end"][stay.number % REMEMBERED] = visit.arrived
        # Of what was sent before, the cache or a probe proves `shared`; `known` is a best guess.
        shared = min(prompt, max(visit.cached, self._deepest_seen(fingerprints)))
        known = min(prompt, max(shared, found[-1].length if found else 0))

        stays: list[Stay] = []
        for probe, (end, before) in _parts(found, shared, known, prompt):
            stay = Stay(now, length if end == prompt else end, visit=self.visits)
            if before:
                away = log2(1 + max(0.0, visit.arrived - before.start))
                stay.turns = before.turns + 1
                stay.pace = (away + before.pace) / 2 if before.turns else away
            stay.kind = _kind(stay, prompt - known if end == prompt else None, visit.reply_length)
            size = stay.length - (stays[-1].length if stays else 0)
            self._remember(stay, fingerprints[probe], size)
            stays.append(stay)
        return stays

    def _deepest_seen(self, fingerprints: list[int]) -> int:
        """The depth of the last probe seen before. A few of the probes past it are noted, so
        that a shared head is found even if it is always evicted before it is used again."""
        newer, older = self._seen
        seen = newer.intersection(fingerprints) | older.intersection(fingerprints)
        last = bisect_right(fingerprints, max(seen)) - 1 if seen else -1
        newer.update(
            fingerprints[last + step] for step in STEPS if 0 <= last + step < len(fingerprints)
        )
        if len(newer) > 2 * REMEMBERED:
            self._seen = set(), newer
        return DEPTHS[last] if seen else 0

    def _remember(self, stay: Stay, fingerprint: int, size: int) -> None:
        stay.number, stay.fingerprint = self._count, fingerprint
        row = self._count % REMEMBERED
        if (old := self._ring.get(row)) and self._waiting.get(old.fingerprint) is old:
            del self._waiting[old.fingerprint]
        self._ring[row] = self._waiting[fingerprint] = stay
        self._seen[0].add(fingerprint)
        self._table[row] = (stay.start, np.inf, size, sum(map(mul, stay.kind, STRIDES)))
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


def _parts(found: list[Stay], shared: int, known: int, prompt: int) -> list[tuple[int, Part]]:
    """A prompt's parts by probe, from the root down. Parts that one probe stands for are one."""
    last = found[-1] if found else None
    # A head that was last used apart from the rest is shared, as a system prompt is.
    heads = [head for head, rest in pairwise(found) if head.visit != rest.visit]
    parts: dict[int, Part] = {
        _probe(head.length): (head.length, head) for head in heads if head.length < shared
    }
    if shared:
        parts[_probe(known)] = (shared, last)
    # A prompt that is mostly new has not come back, whatever it begins with.
    parts[_probe(prompt)] = (prompt, last if 2 * known >= prompt else None)
    return sorted(parts.items())


def _probe(length: int) -> int:
    """The probe that stands for a prefix: short of its end, which a next turn often rewrites."""
    return max(0, bisect_right(DEPTHS, length * (PROBES - 1) // PROBES) - 1)


def _kind(stay: Stay, added: int | None, reply_length: int) -> Kind:
    came_back = stay.turns > 0
    newness = 0 if added is None else min((1 + added).bit_length(), LEVELS.added // 2 - 1)
    return Kind(
        turns=min((1 + stay.turns).bit_length(), LEVELS.turns) - 1,
        pace=min(int(stay.pace) + came_back, LEVELS.pace - 1),
        added=2 * newness + came_back,
        reply=min(reply_length.bit_length(), LEVELS.reply - 1),
    )
