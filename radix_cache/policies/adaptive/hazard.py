"""A survival model of prefix reuse, and the eviction priority that follows from it.

The hazard of reuse (its chance per second, given none so far) is a curve over age, times one
curve for each feature of the kind. Each curve thus learns from many kinds at once.
"""

import numpy as np
from numpy.typing import NDArray

from radix_cache.policies.adaptive.history import LEVELS

Floats = NDArray[np.float64]

PER_OCTAVE = 3
MIN_AGE_SECONDS = 0.25  # seconds; bands of age run from here to three days
BANDS = 20 * PER_OCTAVE
EDGES = np.append(0, MIN_AGE_SECONDS * 2 ** (np.arange(BANDS) / PER_OCTAVE))
WIDTHS = np.diff(EDGES)

HORIZONS = np.minimum(np.arange(BANDS)[:, None] + [1, 2, 3, 4, 6, 8, 11, 15, 20, 30], BANDS)

# Regularisation for sparse data. None of these constants describes the traffic.
PRIOR = 10.0  # the weight, in intervals, of "no different from the others"
TAIL_DECAY = 2 ** (-1 / PER_OCTAVE)  # past the ages seen, the hazard falls with the square of age
HAZARD_FLOOR = 0.1  # times the base: any prompt may be reused in part, short of its probe


def _gaussian_kernel(bands: float) -> Floats:
    apart: Floats = (np.arange(BANDS)[:, None] - np.arange(BANDS)) / bands
    return np.exp(-0.5 * apart * apart)


# A feature has less evidence than the whole, so it borrows more from the ages nearby.
FACTOR_KERNEL, BASE_KERNEL = _gaussian_kernel(PER_OCTAVE / 2), _gaussian_kernel(PER_OCTAVE / 4)


class HazardModel:
    def __init__(self) -> None:
        # Before any evidence, priority falls with age alike for all kinds, which is LRU.
        self._base = 0.1 / EDGES[1:]
        self._factors = [np.ones((levels, BANDS)) for levels in LEVELS]

    def fit(self, intervals: np.ndarray, now: float) -> None:
        """One round of iterative scaling: multiply each curve by reuses seen ÷ expected."""
        kinds, reuses, waited = _event_counts(intervals, now)
        hazard = self._hazard(kinds)
        for factor, levels in zip(self._factors, kinds.T, strict=True):
            cells = levels[:, None] * BANDS + np.arange(BANDS)
            hazard /= factor[levels]
            seen = _sum_into(cells, reuses, len(factor)) @ FACTOR_KERNEL
            expected = _sum_into(cells, waited * hazard, len(factor)) @ FACTOR_KERNEL
            factor[:] = (seen + PRIOR) / (expected + PRIOR)
            hazard *= factor[levels]
        exposure = (waited * hazard).sum(0) / self._base / EDGES[1:]
        self._base = _base_hazard(reuses.sum(0) @ BASE_KERNEL, exposure @ BASE_KERNEL)

    def gittins_index(self, kinds: NDArray[np.int64]) -> Floats:
        """Hits per second held, by kind and band, if held for as long as pays best.

        A prefix whose reuse is due soon thus has a high index before then.
        """
        hazard = self._hazard(kinds) + HAZARD_FLOOR * self._base
        rate = np.clip(hazard * WIDTHS, 1e-12, 5)  # so that no chance rounds to 0 or 1
        survival = np.exp(rate - rate.cumsum(1))  # the chance of reaching each band
        hits = survival * -np.expm1(-rate)
        hits_left, seconds_left = _remaining(hits), _remaining(hits / rate * WIDTHS)
        gained = hits_left[:, :-1, None] - hits_left[:, HORIZONS]
        spent = seconds_left[:, :-1, None] - seconds_left[:, HORIZONS]
        priority: Floats = (gained / spent).max(2)
        return priority

    def _hazard(self, kinds: NDArray[np.int64]) -> Floats:
        hazard = np.tile(self._base, (len(kinds), 1))
        for factor, levels in zip(self._factors, kinds.T, strict=True):
            hazard *= factor[levels]
        return hazard


def _event_counts(intervals: np.ndarray, now: float) -> tuple[NDArray[np.int64], Floats, Floats]:
    """The kinds seen, and by kind and band, the reuses and the seconds of exposure."""
    is_seen = np.bincount(intervals["kind"]) > 0
    codes, rows = np.flatnonzero(is_seen), is_seen.cumsum()[intervals["kind"]] - 1
    age = np.clip(np.minimum(intervals["end"], now) - intervals["start"], 0, EDGES[-1])
    last_band = np.searchsorted(EDGES[1:-1], age, side="right")
    # Hits are counted in tokens, but a long prompt is still only one piece of evidence.
    weight = np.sqrt(intervals["size"])
    weight /= weight.mean()

    def total(values: Floats) -> Floats:
        return _sum_into(rows * BANDS + last_band, weight * values, len(codes))

    passed = _remaining(total(np.ones(len(intervals))))[:, 1:]
    waited = passed * WIDTHS + total(age - EDGES[last_band])
    kinds = np.column_stack(np.unravel_index(codes, LEVELS))
    return kinds, total(np.isfinite(intervals["end"]).astype(float)), waited


def _base_hazard(reuses: Floats, exposure: Floats) -> Floats:
    """The curve over age. Where evidence is thin, a band follows the one before."""
    rates = [0.1]  # hazard times age, which changes slowly from band to band
    for seen, exposed in zip(reuses.tolist(), exposure.tolist(), strict=True):
        rates.append(max(1e-9, (seen + PRIOR * TAIL_DECAY * rates[-1]) / (exposed + PRIOR)))
    hazard: Floats = np.array(rates[1:]) / EDGES[1:]
    return hazard


def _sum_into(cells: NDArray[np.int64], values: Floats, rows: int) -> Floats:
    """Add each value to its cell of a table with a column for each band."""
    sums = np.bincount(cells.ravel(), values.ravel(), rows * BANDS)
    return sums.reshape(rows, BANDS).astype(float)


def _remaining(values: Floats) -> Floats:
    """Sums from each band to the end, and a last 0."""
    sums = np.zeros((len(values), BANDS + 1))
    sums[:, :-1] = values[:, ::-1].cumsum(1)[:, ::-1]
    return sums
