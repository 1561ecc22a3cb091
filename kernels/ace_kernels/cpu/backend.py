"""The native back end: it loads the library, and runs recorded steps on it."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from ace_kernels.batch import Batch
from ace_kernels.cpu import abi
from ace_kernels.cpu.compiler import BuildError, Compiler
from ace_kernels.cpu.isa import Isa
from ace_kernels.cpu.memory import Arena, reserve
from ace_kernels.cpu.pools import NativeKVPool, describe_kv, describe_state, page_bytes
from ace_kernels.cpu.program import Node, Program, Recorder
from ace_kernels.cpu.weights import Packed, Packer, stack
from ace_kernels.interface import COMPRESSED_OPERATIONS, CompiledModel, Operations
from ace_kernels.pools import KVPool, Pools, StatePool
from ace_kernels.quantization import Quantization, Weight
from ace_kernels.shapes import STATE, AttentionShape, Shape, StateShape


class NativeBackend:
    device = "cpu"
    lacks: ClassVar[frozenset[str]] = COMPRESSED_OPERATIONS

    def __init__(self, compiler: Compiler, isa: Isa, *, fixed_point: bool, threads: int) -> None:
        numbers = "16-bit fixed point" if fixed_point else "float32"
        self.description = f"native {isa.name}, {numbers}, {threads} thread{'s' * (threads > 1)}"
        # All instruction sets share one layout, and their results differ only by rounding.
        self.format = f"native-1, {numbers}"
        self._element_bytes = 2 if fixed_point else 4
        self._lock = threading.Lock()
        try:
            self._library = abi.load_library(compiler.build(isa, fixed_point=fixed_point))
        except OSError as error:
            raise BuildError(f"the compiled kernels do not load ({error})") from error
        self._context = self._library.create_context(threads)
        if not self._context:
            raise BuildError(f"the system refused {threads} threads")
        # At exit, a daemon thread may still be inside a step.
        weakref.finalize(self, self._library.destroy_context, self._context).atexit = False
        pack_rows = functools.partial(self._library.pack_rows, self._context)
        self._packer = Packer(pack_rows, self._element_bytes, Arena())

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        quantization: Quantization = "none",
    ) -> Packed:
        with self._lock:
            return self._packer.pack(weight, bias, gated=gated, quantization=quantization)

    def stack(self, matrices: Sequence[Packed]) -> Packed:
        return stack(matrices)

    def new_pool(self, shape: AttentionShape, pages: int) -> KVPool:
        size = page_bytes(shape.head_dim, self._element_bytes)
        storage = reserve(pages * shape.layers * shape.kv_heads * size)
        heads = storage.view(pages, shape.layers, shape.kv_heads, size)
        return NativeKVPool(shape, heads, self._library)

    def new_state_pool(self, shape: StateShape, slots: int) -> StatePool:
        storage = reserve(slots * shape.layers * shape.layer_floats * torch.float32.itemsize)
        states = storage.view(torch.float32).view(slots, shape.layers, shape.layer_floats)
        return StatePool(shape, states)

    def compile(self, forward: Callable[[Operations[Node, Packed]], Node]) -> CompiledModel:
        @functools.cache
        def record(*shapes: tuple[str, Shape]) -> Program:
            recorder = Recorder(dict(shapes))
            forward(recorder)
            return Program(recorder.nodes)

        def step(batch: Batch, pools: Pools) -> Tensor:
            program = record(*((component, pool.shape) for component, pool in pools.items()))
            return self._run(program, batch, pools)

        return step

    def _run(self, program: Program, batch: Batch, pools: Pools) -> Tensor:
        rows = len(batch.sampled if program.sampled_only else batch.tokens)
        result = torch.empty(rows, program.width, dtype=torch.float32)
        step = abi.StepArgs(
            batch.tokens.ctypes.data,
            abi.Batch(batch.positions.ctypes.data, batch.sequences.ctypes.data, len(batch.tokens)),
            batch.sampled.ctypes.data,
            len(batch.sampled),
            result.data_ptr(),
        )
        for index, component in enumerate(abi.KV_POOLS):
            if component in pools:
                step.kv_pools[index] = describe_kv(pools[component], batch.tables(component))
        if STATE in pools:
            step.state_pool = describe_state(pools[STATE], batch.state_slots())
        instructions = program.instructions
        with self._lock:
            finished = self._library.run_step(self._context, instructions, len(instructions), step)
        if not finished:
            raise MemoryError(f"There is no memory for a step of {len(batch.tokens)} tokens.")
        return result
