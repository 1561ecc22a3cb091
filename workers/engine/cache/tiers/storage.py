"""One component's slots in one tier, as rows of bytes."""

from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from ace_kernels import Pool
from radix_cache import Slots

Rows = NDArray[np.uint8]  # [slots, bytes in a slot]


class Storage(Protocol):
    """Reads and writes slots as rows of bytes. Both calls may raise OSError."""

    def read(self, slots: Slots) -> Rows: ...

    def write(self, slots: Slots, rows: Rows) -> None: ...


class DeviceStorage:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def read(self, slots: Slots) -> Rows:
        return self._pool.read(slots).numpy()

    def write(self, slots: Slots, rows: Rows) -> None:
        self._pool.write(slots, torch.from_numpy(rows))


class HostStorage:
    def __init__(self, pool: Pool, slots: int) -> None:
        self._rows = pool.host_rows(slots)

    def read(self, slots: Slots) -> Rows:
        """Neighbouring slots come as a view, which a GPU reads directly. Use it before a write."""
        if len(slots) and (np.diff(slots) == 1).all():
            return self._rows[slots[0] : slots[-1] + 1]
        return self._rows.take(slots, axis=0)

    def write(self, slots: Slots, rows: Rows) -> None:
        self._rows[slots] = rows
