"""Measures what a destination's turns cost, from the latest that finished."""

from collections import defaultdict, deque
from collections.abc import Iterable
from statistics import fmean

from msgspec import Struct

MAX_SAMPLES = 256
MAX_AGE_SECONDS = 600.0


class Sample(Struct, frozen=True, gc=False):
    """A finished turn. Its tokens are the engine's counts, or our estimates if it gave none."""

    endpoint: str
    started_at: float
    first_token_at: float
    finished_at: float
    is_warm: bool
    estimated_prompt: int
    prompt: int
    uncached: int
    output: int


class Costs:
    def __init__(self) -> None:
        self.samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self.token_scale = 1.0  # the engine's tokens for each one that we estimate
        self.prompt_tokens = 1.0  # a mean, as estimated
        self.reply_tokens = 0  # a mean
        self.prefill_seconds = 0.0  # that an endpoint spends on each uncached token
        self.turn_seconds = 0.0  # from one turn's end to the next, while the destination is busy
        self.uncached_turn_seconds = 0.0  # the same, if nothing were cached

    def learn(self, now: float) -> None:
        samples = self.samples
        while samples and samples[0].finished_at < now - MAX_AGE_SECONDS:
            samples.popleft()
        if not samples:
            return
        self.prompt_tokens = fmean([each.estimated_prompt for each in samples]) or 1.0
        self.token_scale = fmean([each.prompt for each in samples]) / self.prompt_tokens or 1.0
        self.reply_tokens = round(fmean([each.output for each in samples]) / self.token_scale)
        self.prefill_seconds = self._prefill_seconds()
        busy = _busy_seconds((each.started_at, each.finished_at) for each in samples)
        self.turn_seconds = busy / len(samples)
        cached = fmean([each.prompt - each.uncached for each in samples])
        endpoints = len({each.endpoint for each in samples})
        self.uncached_turn_seconds = self.turn_seconds + cached * self.prefill_seconds / endpoints

    def _prefill_seconds(self) -> float:
        """Only the time that a cold turn takes beyond a warm one counts.

        So it is about 0 for an engine that reuses nothing, and no room is held there.
        """
        warm = sorted(it.first_token_at - it.started_at for it in self.samples if it.is_warm)
        latency = warm[len(warm) // 4] if warm else 0.0
        prefills: dict[str, list[tuple[float, float]]] = defaultdict(list)
        tokens = 0
        for each in self.samples:
            if not each.is_warm:
                prefills[each.endpoint].append((each.started_at + latency, each.first_token_at))
                tokens += each.uncached
        if not tokens:
            return self.prefill_seconds
        return sum(map(_busy_seconds, prefills.values())) / tokens


def _busy_seconds(intervals: Iterable[tuple[float, float]]) -> float:
    """The time that at least one of these intervals covers."""
    seconds, covered = 0.0, float("-inf")
    for start, end in sorted(intervals):
        if end > max(start, covered):
            seconds += end - max(start, covered)
            covered = end
    return seconds
