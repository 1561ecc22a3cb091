"""Guess a reply's next tokens from what came before, and learn when a guess is worth checking.

A guess is scored against every token of the reply, whether or not it was sent to the model. So the
odds are learned for nothing, and a reply that copies nothing soon pays for no drafts.
"""

from typing import Literal

import numpy as np

from workers.engine.cache.prefix_cache import Tokens

Source = Literal["text", "tree"]

_LONGEST_RUN = 8  # a longer match is no better evidence
_PRIOR_GUESSES = 3.0  # how many guesses the first belief counts for
_MEMORY = 0.9  # the weight that earlier guesses keep at each new one
_NOTHING = np.empty(0, np.int32)


class Drafter:
    def __init__(self) -> None:
        self._expected: Tokens = _NOTHING
        self._source: Source = "text"
        self._run = 0  # how many of the latest tokens agree with the source
        self._on_tree = True  # the reply so far may be a path in the tenant's tree
        self._scores: dict[tuple[Source, int], tuple[float, float]] = {}  # hits and guesses

    @property
    def asks_the_tree(self) -> bool:
        return self._on_tree and self._source != "tree"

    def follow(self, continuation: Tokens, replied: int) -> None:
        """Take what the tree holds after the whole sequence. A reply that left it never returns."""
        self._on_tree = len(continuation) > 0
        if self._on_tree:
            self._expected, self._source, self._run = continuation, "tree", replied + 1

    def observe(self, tokens: Tokens) -> None:
        """Call it each time that the sequence has grown by one token."""
        if len(self._expected):
            hit = bool(self._expected[0] == tokens[-1])
            kind = self._source, min(self._run, _LONGEST_RUN)
            hits, guesses = self._scores.get(kind, (0.0, 0.0))
            self._scores[kind] = _MEMORY * hits + hit, _MEMORY * guesses + 1
            self._expected = self._expected[1:] if hit else _NOTHING
            self._run += 1
        if not len(self._expected):
            self._source = "text"
            self._expected, self._run = _after_longest_echo(tokens)

    def draft(self, most: int, break_even: float) -> Tokens:
        """The expected tokens, for as long as the chance that all are right beats `break_even`."""
        most, chance = min(most, len(self._expected)), 1.0
        for count in range(most):
            chance *= self._odds(min(self._run + count, _LONGEST_RUN))
            if chance <= break_even:
                return self._expected[:count]
        return self._expected[:most]

    def _odds(self, run: int) -> float:
        hits, guesses = self._scores.get((self._source, run), (0.0, 0.0))
        belief = run / (run + 4)
        return (hits + belief * _PRIOR_GUESSES) / (guesses + _PRIOR_GUESSES)


def _after_longest_echo(tokens: Tokens) -> tuple[Tokens, int]:
    """What followed the latest earlier place that ends most like `tokens`, and the match's size."""
    ends, run = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    if not len(ends):
        return _NOTHING, 0
    while run < _LONGEST_RUN:
        longer = ends[(ends >= run) & (tokens[ends - run] == tokens[-1 - run])]
        if not len(longer):
            break
        ends, run = longer, run + 1
    return tokens[ends[-1] + 1 :], run
