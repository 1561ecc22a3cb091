"""Eviction priority by kind and age. All kinds share one axis, so one `np.interp` reads them."""

import numpy as np

from radix_cache.policies.adaptive.hazard import EDGES, HazardModel
from radix_cache.policies.adaptive.history import Features

SPAN = 2.0**32  # seconds of the axis that each kind takes: far more than any age
# Priority is 0 at both ends. An age is negative only if the clock was set back.
AGES = np.array([-SPAN / 4, *EDGES[:-1], SPAN / 2])
# The lowest of many noisy estimates is biased low, so LRU's choice is kept unless another
# leaf's priority is lower by this factor.
MARGIN = 1.5


class PriorityTable:
    def __init__(self, hazard_model: HazardModel, kinds: list[Features]) -> None:
        self._hazard_model = hazard_model
        self._rows: dict[Features, int] = {}
        self._kinds: list[Features] = []
        self._axis, self._priority = np.zeros(0), np.zeros(0)
        # For each kind's oldest and newest leaf: `now` minus its origin is its point on the axis.
        self._origins = np.zeros(0)
        self._oldest = np.zeros(0)  # when each kind's oldest leaf was last used
        self._add_rows(kinds)

    def mark(self, kind: Features, starts: tuple[float, float] | None) -> None:
        """Record when a kind's oldest and newest leaves were last used, or None if it has none."""
        if starts and kind not in self._rows:
            self._add_rows([kind])
        row = self._rows.get(kind)
        if row is not None:
            oldest, newest = starts or (np.inf, np.inf)
            self._oldest[row] = oldest
            self._origins[2 * row] = oldest - row * SPAN
            self._origins[2 * row + 1] = newest - row * SPAN

    def lowest(self, now: float) -> tuple[Features, bool]:
        """The kind with the lowest-priority leaf, and whether that leaf is its newest."""
        priority = np.interp(now - self._origins, self._axis, self._priority)
        priority[self._origins == np.inf] = np.inf
        priority[2 * self._oldest.argmin()] /= MARGIN
        row, newest = divmod(int(priority.argmin()), 2)
        return self._kinds[row], bool(newest)

    def _add_rows(self, kinds: list[Features]) -> None:
        rows = range(len(self._kinds), len(self._kinds) + len(kinds))
        self._rows.update(zip(kinds, rows, strict=True))
        self._kinds += kinds
        priority = np.zeros((len(kinds), len(AGES)))
        priority[:, 1:-1] = self._hazard_model.gittins_index(np.array(kinds))
        self._priority = np.append(self._priority, priority)
        self._axis = np.append(self._axis, SPAN * np.array(rows)[:, None] + AGES)
        self._origins = np.append(self._origins, [np.inf] * 2 * len(kinds))
        self._oldest = np.append(self._oldest, [np.inf] * len(kinds))
