"""Learns how many requests an endpoint can work on at once, from how fast it finishes them.

Beyond that number, more requests only wait inside the engine, in an order that is not ours.
Until an endpoint has shown such a number, its limit doubles whenever it is reached.
"""

from bisect import bisect_left
from dataclasses import dataclass
from math import inf, sqrt

LEVELS = sorted({base << shift for base in (1, 3) for shift in range(31)})  # 1, 2, 3, 4, 6, 8, 12…
INITIAL_LIMIT = 8
# Between two doublings, until a request of the burst has finished. Plain replies show nothing
# until then, so for them it grows with the limit, or a flood would pass whole.
SLOW_START_SECONDS = 0.1
PATIENT_SECONDS = 2.0  # between two doublings after that, since a knee may soon show
NEW_BURST_SECONDS = 1.0  # a burst ends once the limit has held nothing back for this long
NEAR_BEST = 0.92  # a level saturates the engine if it has this share of higher levels' throughput
PREFILL_PER_OUTPUT_TOKEN = 64  # roughly how many prompt tokens take as long as one output token
MIN_SECONDS = 0.1  # faster replies all count as this slow, since no wait in them is worth saving
MEMORY = 0.97  # the weight that running sums keep with each new sample
DECODING_MEMORY = 0.9995  # the same, for the most streams that were decoding at once
# Requests whose sizes vary by less than this are alike, so that one sample measures a level.
ALIKE_SPREAD = 0.25
MIN_SAMPLES = 4
PROBE_ROUNDS = 32  # a round is as many requests as the limit; two of these try other limits


@dataclass(slots=True)
class _Level:
    """The requests that started at about one concurrency."""

    samples: float = 0.0
    work: float = 0.0  # in output tokens, times the concurrency
    seconds: float = 0.0

    @property
    def throughput(self) -> float:
        """By Little's law."""
        return self.work / self.seconds


class ConcurrencyLimit:
    """Finds the knee: the lowest concurrency beyond which throughput does not rise.

    It is never below the number of streams that the engine was seen to decode at once.
    """

    def __init__(self) -> None:
        self.limit = INITIAL_LIMIT
        self.knee: int | None = None
        self.grows_at = inf
        self.most_decoding = 0.0
        self._levels: dict[int, _Level] = {}
        self._work = self._squared_work = self._samples = self._streams = 0.0
        self._had_knee = False
        self._rounds = 0.0
        self._held_at = self._grown_at = -inf
        self._finished = self._finished_at_growth = 0  # requests, since the burst began

    def grow(self, now: float, decoding: int, silent: int) -> None:
        """Slow start. Call it while the limit holds requests back, and again at `grows_at`.

        Of the endpoint's streams, `decoding` have had their first token and `silent` have not.
        """
        if now - self._held_at > NEW_BURST_SECONDS:
            self._finished, self._finished_at_growth, self.grows_at = 0, 0, inf
            self._grown_at = now
        self._held_at = now
        is_starting_all = decoding > 2 * silent + self.limit // 2
        has_turned_over = self._finished - self._finished_at_growth >= 2 * self.limit
        if self.knee:
            self.grows_at = inf
        elif is_starting_all or has_turned_over:
            self._double(now)
        elif (decoding or self._finished) and 2 * silent > decoding:
            self.grows_at = inf  # the silent streams seem to be waiting for the others' places
        elif self._had_knee:
            self.grows_at = inf  # noise may have hidden the knee, so only requests' ends count
        elif self._finished:
            self.grows_at = self._grown_at + PATIENT_SECONDS
        else:
            scale = 1 if decoding or silent else self.limit / INITIAL_LIMIT
            seconds = min(SLOW_START_SECONDS * scale, PATIENT_SECONDS)
            self.grows_at = min(self.grows_at, now + seconds)
        if now >= self.grows_at:
            self._double(now)

    def add(
        self, concurrency: int, uncached: int, output: int, seconds: float, stream: bool
    ) -> None:
        """Takes in a finished request, and the concurrency at which it started."""
        self._finished += 1
        self.most_decoding *= DECODING_MEMORY
        work = 1 + output + uncached / PREFILL_PER_OUTPUT_TOKEN
        self._samples = self._samples * MEMORY + 1
        self._streams = self._streams * MEMORY + stream
        self._work = self._work * MEMORY + work
        self._squared_work = self._squared_work * MEMORY + work * work
        places = LEVELS[bisect_left(LEVELS, concurrency)]
        level = self._levels.get(places) or self._levels.setdefault(places, _Level())
        level.samples = level.samples * MEMORY + 1
        level.work = level.work * MEMORY + work * concurrency
        level.seconds = level.seconds * MEMORY + max(seconds, MIN_SECONDS)
        if self.knee or seconds > MIN_SECONDS:
            self._update()

    def _double(self, now: float) -> None:
        self.limit, self.grows_at = 2 * self.limit, inf
        self._grown_at, self._finished_at_growth = now, self._finished

    def _update(self) -> None:
        spread = sqrt(max(0.0, self._squared_work * self._samples / self._work**2 - 1))
        least = round(self.most_decoding)
        possible = sorted(places for places in self._levels if places >= least)
        knee = self.knee = next((each for each in possible if self._saturates(each, spread)), None)
        if knee is None:
            self.limit = max(self.limit, INITIAL_LIMIT)
            return
        self._had_knee = True
        self._rounds = (self._rounds + 1 / self.limit) % PROBE_ROUNDS
        lower = LEVELS[max(0, LEVELS.index(knee) - 1)]
        tries_lower = self._rounds >= PROBE_ROUNDS - 2 or not self._is_measured(lower, spread)
        if self._rounds >= PROBE_ROUNDS - 1:
            self.limit = max(2 * knee, INITIAL_LIMIT // 2)
        elif tries_lower and lower >= least:
            self.limit = lower
        else:
            self.limit = knee

    def _is_measured(self, places: int, spread: float) -> bool:
        level = self._levels.get(places)
        return level is not None and (spread < ALIKE_SPREAD or level.samples >= MIN_SAMPLES)

    def _saturates(self, places: int, spread: float) -> bool:
        """A large request slows the others and so raises concurrency, which mimics a knee.

        So unless requests are alike, or streams bound the knee from below, it must hold up to four
        times its concurrency.
        """
        far = places * (2 if spread < ALIKE_SPREAD or 2 * self._streams > self._samples else 4)
        higher = [level for above, level in self._levels.items() if above >= far]
        is_loaded = max(self._levels) >= INITIAL_LIMIT  # below that, noise passes for a knee
        if not (is_loaded and self._is_measured(places, spread)):
            return False
        if sum(each.samples for each in higher) < 1.5 + 2 * MIN_SAMPLES * min(1.0, spread):
            return False
        level = self._levels[places]
        best = sum(each.work for each in higher) / sum(each.seconds for each in higher)
        for above, other in self._levels.items():
            if places < above < far and self._is_measured(above, spread):
                best = max(best, other.throughput)
        # The present knee gets the benefit of the doubt, so that noise does not unseat it.
        noise = min(1.0, spread) / sqrt(level.samples) if places == self.knee else 0.0
        return level.throughput * (1 + noise) >= NEAR_BEST * best
