"""Every kind's worth by age, laid end to end on one axis, so that one pass reads them all."""

import numpy as np

from radix_cache.policies.adaptive.history import Kind
from radix_cache.policies.adaptive.returns import EDGES, Returns

SPAN = 2.0**32  # seconds of the axis that each kind takes: far more than any age
# Worth falls to nothing toward both ends; a negative age comes of a clock that was set back.
AGES = np.array([-SPAN / 4, *EDGES[:-1], SPAN / 2])
# Worth is an estimate, and the least of many estimates is too low. So LRU's choice stands
# unless another leaf is worth less by this factor.
MARGIN = 1.5


class Chart:
    def __init__(self, returns: Returns, kinds: list[Kind]) -> None:
        self._returns = returns
        self._rows: dict[Kind, int] = {}
        self._kinds: list[Kind] = []
        self._axis, self._worth = np.zeros(0), np.zeros(0)
        # Two for each kind. `now` less an origin is the place on the axis of a queue's end.
        self._origins = np.zeros(0)
        self._oldest = np.zeros(0)  # when each kind's oldest leaf began its stay
        self._draw(kinds)

    def mark(self, kind: Kind, starts: tuple[float, float] | None) -> None:
        """Note when a kind's oldest and newest leaves began their stays, if it has any."""
        if starts and kind not in self._rows:
            self._draw([kind])
        if (row := self._rows.get(kind)) is not None:
            oldest, newest = starts or (np.inf, np.inf)
            self._oldest[row] = oldest
            self._origins[2 * row] = oldest - row * SPAN
            self._origins[2 * row + 1] = newest - row * SPAN

    def lowest(self, now: float) -> tuple[Kind, bool]:
        """The kind with the least worthy leaf, and whether that is its newest."""
        worth = np.interp(now - self._origins, self._axis, self._worth)
        worth[self._origins == np.inf] = np.inf
        worth[2 * self._oldest.argmin()] /= MARGIN
        row, newest = divmod(int(worth.argmin()), 2)
        return self._kinds[row], bool(newest)

    def _draw(self, kinds: list[Kind]) -> None:
        rows = range(len(self._kinds), len(self._kinds) + len(kinds))
        self._rows.update(zip(kinds, rows, strict=True))
        self._kinds += kinds
        worth = np.zeros((len(kinds), len(AGES)))
        worth[:, 1:-1] = self._returns.worth(np.array(kinds))
        self._worth = np.append(self._worth, worth)
        self._axis = np.append(self._axis, SPAN * np.array(rows)[:, None] + AGES)
        self._origins = np.append(self._origins, [np.inf] * 2 * len(kinds))
        self._oldest = np.append(self._oldest, [np.inf] * len(kinds))
