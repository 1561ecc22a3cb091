"""Times in logarithmic buckets. Adding two histograms loses nothing, unlike two percentiles."""

import math
from enum import IntEnum

import numpy as np

# Stored rollups depend on these three.
_SHORTEST_MS = 0.1
_GROWTH = 1.08  # so a bucket's middle is within 4% of any time in it
_BUCKETS = 256  # to nine hours


class LatencyKind(IntEnum):
    """WHOLE_* are non-streamed replies, whose time is to the last token, not the first."""

    HIT = 0
    MISS = 1
    WHOLE_HIT = 2
    WHOLE_MISS = 3


def cell_of(kind: LatencyKind, ms: float) -> int:
    bucket = int(math.log(max(ms, _SHORTEST_MS), _GROWTH) - math.log(_SHORTEST_MS, _GROWTH))
    return kind * _BUCKETS + min(bucket, _BUCKETS - 1)


class Histograms:
    """One histogram for each LatencyKind."""

    def __init__(self) -> None:
        self.cells = np.zeros(len(LatencyKind) * _BUCKETS, np.int64)

    def count(self, kind: LatencyKind) -> int:
        return int(self.cells.reshape(-1, _BUCKETS)[kind].sum())

    def percentile(self, kind: LatencyKind, percent: int) -> float | None:
        running = self.cells.reshape(-1, _BUCKETS)[kind].cumsum()
        if not running[-1]:
            return None
        bucket = int(running.searchsorted(math.ceil(running[-1] * percent / 100)))
        return round(_SHORTEST_MS * math.pow(_GROWTH, bucket + 0.5), 2)

    def packed(self) -> bytes:
        """A pair of cell and count for each cell in use."""
        used = self.cells.nonzero()[0]
        return np.column_stack((used, self.cells[used])).astype("<u4").tobytes()

    def add_packed(self, packed: bytes | memoryview) -> None:
        pairs = np.frombuffer(packed, "<u4")
        self.cells[pairs[::2]] += pairs[1::2]
