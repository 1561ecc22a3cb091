"""The native back end's pools: KV pages as native/pages.h lays them out, and recurrent states."""

import ctypes
from dataclasses import dataclass

import torch
from torch import Tensor

from ace_kernels.batch import PAGE_TOKENS, Indices
from ace_kernels.cpu import abi
from ace_kernels.cpu.memory import commit, round_up
from ace_kernels.cpu.weights import PANEL, STRIP
from ace_kernels.pools import KVPool, StatePool


def page_bytes(head_dim: int, element_bytes: int) -> int:
    """The size of one head's page."""
    elements = round_up(head_dim, STRIP) + round_up(head_dim, PANEL)
    return PAGE_TOKENS * (elements * element_bytes + 2 * torch.float32.itemsize)


@dataclass(frozen=True, eq=False)
class NativeKVPool(KVPool):
    library: ctypes.CDLL

    def commit(self, pages: slice) -> None:
        commit(self.storage[pages])

    def _gather(self, slots: Tensor) -> Tensor:
        rows = torch.empty(len(slots), self.slot_bytes, dtype=torch.uint8)
        self._copy(self.library.read_slots, slots, rows)
        return rows

    def _scatter(self, slots: Tensor, rows: Tensor) -> None:
        self._copy(self.library.write_slots, slots, rows)

    def _copy(self, function: "ctypes._NamedFuncPointer", slots: Tensor, rows: Tensor) -> None:
        slots = slots.contiguous()
        function(describe_kv(self), slots.data_ptr(), len(slots), rows.data_ptr())


def describe_kv(pool: KVPool, tables: Indices | None = None) -> abi.KVPool:
    shape = pool.shape
    window = min(shape.window or abi.NO_WINDOW, abi.NO_WINDOW)
    sizes = (shape.layers, shape.heads, shape.kv_heads, shape.head_dim, window)
    paging = () if tables is None else (tables.shape[1], tables.ctypes.data)
    return abi.KVPool(pool.storage.data_ptr(), *sizes, *paging)


def describe_state(pool: StatePool, slots: Indices) -> abi.StatePool:
    shape = pool.shape
    sizes = (shape.layers, shape.heads, shape.head_dim, shape.groups, shape.state_dim, shape.taps)
    return abi.StatePool(pool.storage.data_ptr(), *sizes, slots.ctypes.data)
