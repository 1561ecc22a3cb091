"""A loaded model: chunks of tokens in, logits out, with KV and states kept in pools."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ace_kernels import PAGE_TOKENS, STATE, WINDOW, Backend, Batch, Chunk, KVPool, Pool, Pools
from ace_kernels.batch import Indices
from ace_kernels.pools import LatentPool, synchronize
from ace_kernels.quantization import Quantization
from ace_kernels.shapes import FULL, LatentShape, Shape, StateShape
from ace_kernels.steps import HostSteps, SamplesOnDevice, Steps
from workers.engine.models.config import ModelConfig
from workers.engine.models.families import FAMILIES
from workers.engine.models.weights import Tensors, Weights


class Model:
    """A model on one back end. It runs one forward pass at a time."""

    def __init__(
        self,
        config: ModelConfig,
        tensors: Tensors,
        backend: Backend[Any, Any],
        quantization: Quantization = "none",
    ) -> None:
        matrices = config.matrix_format(quantization)
        weights = "" if matrices == "none" else f", {matrices} weights"
        self.config = config
        self.backend = backend.description + weights
        self.kv_format = backend.format + weights  # Slots move only between equal formats.
        self._backend = backend
        # What an FP8 checkpoint left in 16 bits stays so.
        packer = Weights(tensors, backend, "none" if config.fp8 else quantization)
        family = FAMILIES[config.architecture](config, packer)
        self._step = backend.compile(family.forward_pass())

    def new_pools(self, slots: Mapping[str, int]) -> Pools:
        """Allocates the pools. `slots` gives each component's tokens or state checkpoints."""
        shapes = self.config.shapes
        pools = {name: self._new_pool(shape, slots[name]) for name, shape in shapes.items()}
        # A back end records, compiles or captures at its first step. No request should wait for it.
        first = np.zeros(1, np.int32)
        self.forward([self.chunk(first, 0, first, logits=1)], pools)
        return pools

    def chunk(
        self, tokens: Indices, start: int, pages: Indices, logits: int, state: int = 0
    ) -> Chunk:
        """For a sequence outside any cache: one page table for both pools, and one state slot."""
        window_pages = pages if WINDOW in self.config.shapes else None
        slots = (state, state) if STATE in self.config.shapes else None
        chunk = Chunk(tokens, start, pages, logits, window_pages, slots)
        if ratios := self.config.ratios:  # A group takes the slot number of its last token.
            by_token = (pages[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel()
            chunk.groups = {name: by_token[ratio - 1 :: ratio] for name, ratio in ratios.items()}
        return chunk

    def forward(self, chunks: Sequence[Chunk], pools: Pools) -> Tensor:
        """Store the chunks' KV and states, and return float32 [wanted logits, vocabulary].

        A layer stores every chunk's KV before any chunk attends, so a chunk may read pages
        that another chunk of the same step writes. It may not use a state that another writes.
        """
        batch = self._batch(pools, chunks)
        _check_range("Token ids", batch.tokens, self.config.vocab_size)
        _check_range("Page numbers", batch.tables(FULL), pools[FULL].pages)
        if window := self.config.window:
            for table, chunk in zip(batch.tables(WINDOW), chunks, strict=True):
                table[: max(chunk.start - window + 1, 0) // PAGE_TOKENS] = 0  # Never read.
            _check_range("Window page numbers", batch.tables(WINDOW), pools[WINDOW].pages)
        logits = self._step(batch, pools)
        return synchronize(logits)  # The step's slots may now be copied on another stream.

    def steps(self, pools: Pools) -> Steps:
        """Forward passes with their sampling, on the device where the back end can do that."""
        if isinstance(self._step, SamplesOnDevice):
            return self._step.steps(pools, self.config.vocab_size, partial(self._batch, pools))
        return self.host_steps(pools)

    def host_steps(self, pools: Pools) -> Steps:
        return HostSteps(partial(self.forward, pools=pools), self._backend.device)

    def _batch(self, pools: Pools, chunks: Sequence[Chunk]) -> Batch:
        """Kernels index memory unchecked, so callers also check the tokens and pages."""
        batch = Batch.of(chunks)
        if {name: pool.shape for name, pool in pools.items()} != self.config.shapes:
            raise ValueError("These pools belong to another model.")
        if STATE in pools:
            _check_states(batch, pools[STATE].slots)
        return batch

    def _new_pool(self, shape: Shape, slots: int) -> Pool:
        if isinstance(shape, StateShape):
            return self._backend.new_state_pool(shape, slots)
        if isinstance(shape, LatentShape):
            return LatentPool(shape, torch.empty(slots, shape.floats, device=self._backend.device))
        if shape.layers == 0:
            return KVPool(shape, torch.empty(slots // PAGE_TOKENS, 0))
        return self._backend.new_pool(shape, slots // PAGE_TOKENS)


def _check_range(what: str, numbers: Indices, count: int) -> None:
    if numbers.min() < 0 or numbers.max() >= count:
        raise ValueError(f"{what} must lie between 0 and {count - 1}.")


def _check_states(batch: Batch, slots: int) -> None:
    read, written = batch.state_slots().T
    continued = batch.positions[batch.sequence_bounds()[:-1]] > 0
    _check_range("State slots", np.concatenate([read[continued], written]), slots)
    used = {*written.tolist()}
    if len(used) < len(written) or not used.isdisjoint(read[read != written].tolist()):
        raise ValueError("No chunk may use a state slot that another in its step writes.")
