"""Converts the gateway's token estimates for a prompt's prefixes into the engine's tokens."""

from collections.abc import Callable
from itertools import accumulate

from bus.misses import MissEvidence

MIN_TOKEN_RATIO = 0.7  # lower bound on real tokens ÷ estimated tokens for a prefix


class TokenScale:
    def __init__(self, served: MissEvidence, counted: Callable[[int], int | None]) -> None:
        """`counted(n)` is an engine's token count for the first n segments, if one is known."""
        self.estimates = [0, *accumulate(memoryview(served.chain.tokens).cast("q"))]
        self.total = served.prompt_tokens or self.estimates[-1]
        self.ratio = self.total / self.estimates[-1]
        self._counted = counted

    def tokens(self, segments: int) -> int:
        known = self._known(segments)
        return round(self.estimates[segments] * self.ratio) if known is None else known

    def at_least(self, segments: int) -> int:
        known = self._known(segments)
        if known is None:
            return round(self.estimates[segments] * min(self.ratio, 1) * MIN_TOKEN_RATIO)
        return known

    def _known(self, segments: int) -> int | None:
        if segments == len(self.estimates) - 1:
            return self.total
        counted = self._counted(segments) if segments else 0
        return counted and min(counted, self.total)
