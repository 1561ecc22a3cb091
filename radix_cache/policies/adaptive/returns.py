"""How soon each kind of prefix comes back, and so what it is worth at each age.

The hazard of a return (its chance per second, given none so far) is a curve over age, times one
curve for each feature of the kind. Each curve thus learns from many kinds at once.
"""

import numpy as np
from numpy.typing import NDArray

from radix_cache.policies.adaptive.history import LEVELS

Floats = NDArray[np.float64]

PER_OCTAVE = 3
YOUNGEST = 0.25  # seconds; bands of age run from here to three days
BANDS = 20 * PER_OCTAVE
EDGES = np.append(0, YOUNGEST * 2 ** (np.arange(BANDS) / PER_OCTAVE))
WIDTHS = np.diff(EDGES)

HORIZONS = np.minimum(np.arange(BANDS)[:, None] + [1, 2, 3, 4, 6, 8, 11, 15, 20, 30], BANDS)

# These say how far to trust thin evidence. None says anything about the traffic itself.
PRIOR = 10.0  # the weight, in stays, of "no different from the others"
FADE = 2 ** (-1 / PER_OCTAVE)  # past the ages seen, the hazard falls with the square of age
DOUBT = 0.1  # no kind is hopeless: a prompt may be reused in part, short of its probe


def _blur(bands: float) -> Floats:
    apart: Floats = (np.arange(BANDS)[:, None] - np.arange(BANDS)) / bands
    return np.exp(-0.5 * apart * apart)


# A feature has less evidence than the whole, so it borrows more from the ages nearby.
FACTOR_BLUR, BASE_BLUR = _blur(PER_OCTAVE / 2), _blur(PER_OCTAVE / 4)


class Returns:
    def __init__(self) -> None:
        # Before any evidence, worth falls with age alike for all kinds, which is LRU.
        self._base = 0.1 / EDGES[1:]
        self._factors = [np.ones((levels, BANDS)) for levels in LEVELS]

    def learn(self, stays: np.ndarray, now: float) -> None:
        """One round of fitting, from the last: scale each curve by returns seen ÷ expected."""
        kinds, returned, waited = _tally(stays, now)
        hazard = self._hazard(kinds)
        for factor, levels in zip(self._factors, kinds.T, strict=True):
            cells = levels[:, None] * BANDS + np.arange(BANDS)
            hazard /= factor[levels]
            seen = _sum_into(cells, returned, len(factor)) @ FACTOR_BLUR
            expected = _sum_into(cells, waited * hazard, len(factor)) @ FACTOR_BLUR
            factor[:] = (seen + PRIOR) / (expected + PRIOR)
            hazard *= factor[levels]
        exposure = (waited * hazard).sum(0) / self._base / EDGES[1:]
        self._base = _base_hazard(returned.sum(0) @ BASE_BLUR, exposure @ BASE_BLUR)

    def worth(self, kinds: NDArray[np.int64]) -> Floats:
        """Hits per second held, by kind and band, if held for as long as pays best.

        That is the Gittins index: a prefix that is due back soon is worth keeping before then.
        """
        hazard = self._hazard(kinds) + DOUBT * self._base
        rate = np.clip(hazard * WIDTHS, 1e-12, 5)  # so that no chance rounds to 0 or 1
        away = np.exp(rate - rate.cumsum(1))  # the chance of reaching each band
        hits = away * -np.expm1(-rate)
        hits_left, seconds_left = _remaining(hits), _remaining(hits / rate * WIDTHS)
        gained = hits_left[:, :-1, None] - hits_left[:, HORIZONS]
        spent = seconds_left[:, :-1, None] - seconds_left[:, HORIZONS]
        worth: Floats = (gained / spent).max(2)
        return worth

    def _hazard(self, kinds: NDArray[np.int64]) -> Floats:
        hazard = np.tile(self._base, (len(kinds), 1))
        for factor, levels in zip(self._factors, kinds.T, strict=True):
            hazard *= factor[levels]
        return hazard


def _tally(stays: np.ndarray, now: float) -> tuple[NDArray[np.int64], Floats, Floats]:
    """The kinds seen, and by kind and band, the returns and the seconds spent waiting."""
    is_seen = np.bincount(stays["kind"]) > 0
    codes, rows = np.flatnonzero(is_seen), is_seen.cumsum()[stays["kind"]] - 1
    age = np.clip(np.minimum(stays["end"], now) - stays["start"], 0, EDGES[-1])
    last_band = np.searchsorted(EDGES[1:-1], age, side="right")
    # Hits are counted in tokens, but a long prompt is still only one piece of evidence.
    weight = np.sqrt(stays["size"])
    weight /= weight.mean()

    def total(values: Floats) -> Floats:
        return _sum_into(rows * BANDS + last_band, weight * values, len(codes))

    passed = _remaining(total(np.ones(len(stays))))[:, 1:]
    waited = passed * WIDTHS + total(age - EDGES[last_band])
    kinds = np.column_stack(np.unravel_index(codes, LEVELS))
    return kinds, total(np.isfinite(stays["end"]).astype(float)), waited


def _base_hazard(returned: Floats, exposure: Floats) -> Floats:
    """The curve over age. Where evidence is thin, a band follows the one before."""
    rates = [0.1]  # hazard times age, which changes slowly from band to band
    for seen, exposed in zip(returned.tolist(), exposure.tolist(), strict=True):
        rates.append(max(1e-9, (seen + PRIOR * FADE * rates[-1]) / (exposed + PRIOR)))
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
