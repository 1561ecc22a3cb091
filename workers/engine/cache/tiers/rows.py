"""One component's slots in one tier, as rows of bytes."""

from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from kernels import Pool
from radix_cache import Slots

Rows = NDArray[np.uint8]  # [slots, bytes in a slot]


class Shelf(Protocol):
    """Both calls may raise OSError."""

    def read(self, slots: Slots) -> Rows: ...

    def write(self, slots: Slots, rows: Rows) -> None: ...


class DeviceShelf:
    """A model whose layers all slide has a full-attention pool of empty slots."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def read(self, slots: Slots) -> Rows:
        if not self._pool.slot_bytes:
            return np.empty((len(slots), 0), np.uint8)
        return self._pool.read(slots).numpy()

    def write(self, slots: Slots, rows: Rows) -> None:
        if rows.size:
            self._pool.write(slots, torch.from_numpy(rows))


class HostShelf:
    """Memory is committed only as slots are written."""

    def __init__(self, slots: int, slot_bytes: int) -> None:
        self._rows = np.empty((slots, slot_bytes), np.uint8)

    def read(self, slots: Slots) -> Rows:
        return self._rows.take(slots, axis=0)

    def write(self, slots: Slots, rows: Rows) -> None:
        self._rows[slots] = rows
