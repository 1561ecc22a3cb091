"""Pack weights for the native library, and run recorded steps on it."""

import functools
import threading
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from kernels.batch import PAGE_TOKENS, Batch
from kernels.cpu import abi
from kernels.cpu.compiler import BuildError, Compiler
from kernels.cpu.forms import Form
from kernels.cpu.memory import Arena, reserve
from kernels.cpu.program import Node, Packed, Program, Recorder
from kernels.interface import AttentionShape, KVPool, Operations, Step

# As in native/element.h and native/tile.h.
GROUP = 16
STRIP = 16
PANEL = 32

PACKING_ROWS = 1024  # Weights pass through float32 this many rows at a time.


def page_bytes(head_dim: int, element_bytes: int) -> int:
    """The size of one head's page, as native/pages.h lays it out."""
    elements = _round_up(head_dim, GROUP) + _round_up(head_dim, PANEL)
    return PAGE_TOKENS * (elements * element_bytes + 2 * torch.float32.itemsize)


class NativeBackend:
    device = "cpu"

    def __init__(self, compiler: Compiler, form: Form, *, fixed_point: bool, threads: int) -> None:
        numbers = "16-bit fixed point" if fixed_point else "float32"
        self.description = f"native {form.name}, {numbers}, {threads} thread{'s' * (threads > 1)}"
        self._element_bytes = 2 if fixed_point else 4
        self._arena = Arena()
        self._lock = threading.Lock()
        try:
            self._library = abi.load_library(compiler.build(form, fixed_point=fixed_point))
        except OSError as error:
            raise BuildError(f"the compiled kernels do not load ({error})") from error
        self._machine = self._library.create_machine(threads)
        if not self._machine:
            raise BuildError(f"the system refused {threads} threads")
        # At exit, a daemon thread may still be inside a step.
        weakref.finalize(self, self._library.destroy_machine, self._machine).atexit = False

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Packed:
        rows, inputs = weight.shape
        outputs = rows // 2 if gated else rows
        columns = 2 * _round_up(outputs, STRIP) if gated else _round_up(outputs, PANEL)
        vector_bytes = columns * torch.float32.itemsize
        strip_bytes = columns * _round_up(inputs, GROUP) * self._element_bytes
        memory = self._arena.take(2 * vector_bytes + strip_bytes)
        parts = memory.tensor_split([vector_bytes, 2 * vector_bytes])
        scales, biases, strips = (part.data_ptr() for part in parts)
        matrix = abi.Matrix(strips, scales, biases, inputs, outputs, gated)

        bias = torch.zeros(rows) if bias is None else bias.float().contiguous()
        for first in range(0, rows, PACKING_ROWS):
            part = weight[first : first + PACKING_ROWS].float().contiguous()
            with self._lock:
                self._library.pack_rows(
                    self._machine,
                    matrix,
                    part.data_ptr(),
                    bias[first:].data_ptr(),
                    first,
                    len(part),
                )
        return Packed(matrix, memory)

    def new_pool(self, shape: AttentionShape, pages: int) -> KVPool:
        size = page_bytes(shape.head_dim, self._element_bytes)
        storage = reserve(pages * shape.layers * shape.kv_heads * size)
        return KVPool(shape, storage.view(pages, shape.layers, shape.kv_heads, size))

    def compile(self, forward: Callable[[Operations[Node, Packed]], Node]) -> Step:
        @functools.cache
        def record(shape: AttentionShape) -> Program:
            recorder = Recorder(shape)
            forward(recorder)
            return Program(recorder.nodes)

        return lambda batch, pool: self._run(record(pool.shape), batch, pool)

    def _run(self, program: Program, batch: Batch, pool: KVPool) -> Tensor:
        shape, sampled = pool.shape, batch.only_sampled()
        rows = len((sampled if program.sampled_only else batch).tokens)
        result = torch.empty(rows, program.width, dtype=torch.float32)
        native_pool = abi.Pool(
            pool.storage.data_ptr(), shape.layers, shape.heads, shape.kv_heads, shape.head_dim
        )
        with self._lock:
            finished = self._library.run_step(
                self._machine,
                program.instructions,
                len(program.instructions),
                _native_batch(batch),
                _native_batch(sampled),
                batch.sampled.ctypes.data,
                native_pool,
                result.data_ptr(),
            )
        if not finished:
            raise MemoryError(f"There is no memory for a step of {len(batch.tokens)} tokens.")
        return result


def _native_batch(batch: Batch) -> abi.Batch:
    arrays = (batch.tokens, batch.positions, batch.sequences, batch.page_tables)
    addresses = (array.ctypes.data for array in arrays)
    return abi.Batch(*addresses, batch.page_tables.shape[1], len(batch.tokens))


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
