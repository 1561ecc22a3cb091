"""The device memory of each cache component, and how its slots leave and enter as bytes."""

import contextlib
import functools
import mmap
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ace_kernels.batch import PAGE_TOKENS
from ace_kernels.shapes import AttentionShape, LatentShape, StateShape


class Pool:
    """Numbered slots. `read` and `write` may run on any thread, beside a step on other slots.

    Each call has ended on the device when it returns, as a step has, so none waits for another.
    """

    storage: Tensor

    @property
    def slots(self) -> int:
        return len(self.storage)

    @property
    def slot_bytes(self) -> int:
        return self.storage.nbytes // self.slots

    def host_rows(self, count: int) -> NDArray[np.uint8]:
        """Host memory for `count` slots. A GPU takes any run of it in `write` with no staging."""
        if self.storage.is_cuda and count * self.slot_bytes:
            return _pinned(count * self.slot_bytes).reshape(count, self.slot_bytes)
        return np.empty((count, self.slot_bytes), np.uint8)  # Committed only as it is written.

    def read(self, slots: ArrayLike) -> Tensor:
        """A copy of the slots, as uint8 [slots, slot_bytes] on the CPU."""
        with _on_side_stream(self.storage.device):
            index = self._index(slots)
            if len(index) * self.slot_bytes == 0:
                return torch.empty(len(index), self.slot_bytes, dtype=torch.uint8)
            rows = self._gather(index)
            if not rows.is_cuda:
                return rows
            pinned = torch.empty(rows.shape, dtype=torch.uint8, pin_memory=True)
            return pinned.copy_(rows, non_blocking=True)

    def write(self, slots: ArrayLike, rows: Tensor) -> None:
        """Put back what `read` gave, into any slots of a pool with the same format."""
        with _on_side_stream(self.storage.device):
            index = self._index(slots)
            if rows.dtype != torch.uint8 or rows.shape != (len(index), self.slot_bytes):
                raise ValueError(
                    f"{len(index)} slots take {len(index)} rows of {self.slot_bytes} bytes, "
                    f"not {rows.dtype} {list(rows.shape)}."
                )
            if rows.numel() == 0:
                return
            if self.storage.is_cuda:  # Rows that are pinned already are not copied to pin them.
                rows = rows.pin_memory().to(self.storage.device, non_blocking=True)
            self._scatter(index, rows.contiguous())

    def _gather(self, slots: Tensor) -> Tensor:
        return self.storage[slots].flatten(1).view(torch.uint8)

    def _scatter(self, slots: Tensor, rows: Tensor) -> None:
        self.storage[slots] = rows.view(self.storage.dtype).view(-1, *self.storage.shape[1:])

    def _index(self, slots: ArrayLike) -> Tensor:
        index = np.array(slots, np.int64)
        if len(index) and not 0 <= index.min() <= index.max() < self.slots:
            raise ValueError(f"Slots must lie between 0 and {self.slots - 1}.")
        return torch.from_numpy(index).to(self.storage.device)


@dataclass(frozen=True, eq=False)
class KVPool(Pool):
    """Keys and values in pages. A slot is one token's: page * PAGE_TOKENS + offset.

    What lies past a sequence's end, or before its window, never affects a result.
    """

    shape: AttentionShape
    # [pages, layers, kv_heads, PAGE_TOKENS, 2, head_dim]. A back end that lays a head's page out
    # in another way overrides `_gather` and `_scatter`.
    storage: Tensor

    @property
    def is_fp8(self) -> bool:
        """In that layout, FP8 is held as bytes, which every device can index and copy."""
        return self.storage.dtype == torch.uint8

    @property
    def pages(self) -> int:
        return len(self.storage)

    @property
    def slots(self) -> int:
        return self.pages * PAGE_TOKENS

    def commit(self, pages: slice) -> None:
        """Get memory for pages ahead of their first use, if this pool gets it only on demand."""

    def copy_page(self, source: int, target: int) -> None:
        """On a GPU the copy is queued, and has been made by the end of the next step."""
        self.storage[target] = self.storage[source]

    def _gather(self, slots: Tensor) -> Tensor:
        tokens = self.storage[slots // PAGE_TOKENS, :, :, slots % PAGE_TOKENS]
        return tokens.flatten(1).view(torch.uint8)

    def _scatter(self, slots: Tensor, rows: Tensor) -> None:
        tokens = rows.view(self.storage.dtype).view(-1, *self.storage[0, :, :, 0].shape)
        self.storage[slots // PAGE_TOKENS, :, :, slots % PAGE_TOKENS] = tokens


@dataclass(frozen=True, eq=False)
class StatePool(Pool):
    """Recurrent states. A slot is one checkpoint: every layer's state after some token."""

    shape: StateShape
    storage: Tensor  # float32 [slots, layers, layer_floats]; the inner layout is the back end's.


@dataclass(frozen=True, eq=False)
class LatentPool(Pool):
    """Compressed attention's vectors. Where a slot is one token's, slots come in pages."""

    shape: LatentShape
    storage: Tensor  # float32 [slots, floats]

    @property
    def pages(self) -> int:
        return self.slots // PAGE_TOKENS

    def part(self, name: str) -> Tensor:
        """A view of one named vector in every slot."""
        names, widths = zip(*self.shape.parts, strict=True)
        return torch.split(self.storage, list(widths), dim=1)[names.index(name)]

    def copy_page(self, source: int, target: int) -> None:
        pages = self.storage.view(self.pages, -1)
        pages[target] = pages[source]
        synchronize(self.storage)


# By component: the pool that suits its shape.
Pools = Mapping[str, Any]


def synchronize(tensor: Tensor) -> Tensor:
    """Wait for the work that this thread has queued on the tensor's GPU, if it is on one."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
    return tensor


def _pinned(size: int) -> NDArray[np.uint8]:
    """Torch's own pinned allocator would round a whole tier up to a power of two."""
    memory = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)
    runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    if error := int(runtime.cudaHostRegister(memory.ctypes.data, size, 0)):
        raise MemoryError(f"CUDA could not pin {size >> 20:,} MB of host memory (error {error}).")
    weakref.finalize(memory, runtime.cudaHostUnregister, memory.ctypes.data).atexit = False
    return memory


@contextlib.contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    """On a GPU, run the block on a side stream, so that it overlaps with the running step."""
    if device.type != "cuda":
        yield
        return
    stream = _side_stream(device)
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
