"""Propose draft tokens for speculative decoding, from n-gram matches and from the radix tree.

A proposal is scored against every output token, whether or not the model verified it. So the
acceptance rate is learned for free, and a reply that copies nothing soon gets no drafts.
"""

from typing import Literal

import numpy as np

from workers.engine.cache.prefix_cache import Tokens

Source = Literal["text", "tree"]

_MAX_NGRAM = 8  # a longer match is no better evidence
_PRIOR_GUESSES = 3.0  # the weight of the prior, in guesses
_DECAY = 0.9  # the weight that earlier guesses keep at each new one
_NO_TOKENS = np.empty(0, np.int32)


class DraftProposer:
    def __init__(self) -> None:
        self._expected: Tokens = _NO_TOKENS
        self._source: Source = "text"
        self._run = 0  # how many of the latest tokens agree with the source
        self._on_tree = True  # the reply so far may be a path in the tenant's tree
        self._scores: dict[tuple[Source, int], tuple[float, float]] = {}  # hits and guesses

    @property
    def needs_tree_lookup(self) -> bool:
        return self._on_tree and self._source != "tree"

    @property
    def has_proposal(self) -> bool:
        return len(self._expected) > 0

    def follow(self, continuation: Tokens, num_output_tokens: int) -> None:
        """Takes the tree's continuation as the proposal. An empty one ends the lookups."""
        self._on_tree = len(continuation) > 0
        if self._on_tree:
            self._expected, self._source, self._run = continuation, "tree", num_output_tokens + 1

    def observe(self, tokens: Tokens, *, search: bool = True) -> None:
        """Scores the proposal against the newest token. Call it after every output token."""
        if len(self._expected):
            hit = bool(self._expected[0] == tokens[-1])
            kind = self._source, min(self._run, _MAX_NGRAM)
            hits, guesses = self._scores.get(kind, (0.0, 0.0))
            self._scores[kind] = _DECAY * hits + hit, _DECAY * guesses + 1
            self._expected = self._expected[1:] if hit else _NO_TOKENS
            self._run += 1
        if not len(self._expected):
            self._source = "text"
            if search:
                self._expected, self._run = _ngram_lookup(tokens)

    def draft(self, most: int, break_even: float) -> Tokens:
        """The expected tokens, for as long as the chance that all are right beats `break_even`."""
        most, chance = min(most, len(self._expected)), 1.0
        for count in range(most):
            chance *= self._acceptance_rate(min(self._run + count, _MAX_NGRAM))
            if chance <= break_even:
                return self._expected[:count]
        return self._expected[:most]

    def _acceptance_rate(self, run: int) -> float:
        hits, guesses = self._scores.get((self._source, run), (0.0, 0.0))
        prior = run / (run + 4)
        return (hits + prior * _PRIOR_GUESSES) / (guesses + _PRIOR_GUESSES)


def _ngram_lookup(tokens: Tokens) -> tuple[Tokens, int]:
    """The tokens after the latest longest n-gram match of the suffix, and that match's length."""
    ends, run = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    if not len(ends):
        return _NO_TOKENS, 0
    while run < _MAX_NGRAM:
        longer = ends[(ends >= run) & (tokens[ends - run] == tokens[-1 - run])]
        if not len(longer):
            break
        ends, run = longer, run + 1
    return tokens[ends[-1] + 1 :], run
