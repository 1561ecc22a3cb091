"""One layer's attention over random KV, to compare with the reference and to time."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ace_kernels.batch import PAGE_TOKENS, Batch, Chunk, Indices
from ace_kernels.gpu.metadata import metadata_on
from ace_kernels.gpu.operations import TritonOperations
from ace_kernels.gpu.tuning import Tuning
from ace_kernels.interface import Attention
from ace_kernels.pools import KVPool
from ace_kernels.quantization import KVDType, to_e4m3
from ace_kernels.reference import ReferenceBackend, ReferenceOperations, relative_error
from ace_kernels.shapes import FULL, AttentionShape

CHECKED_ROWS = 300  # The last of each chunk.
LAYERS = 8  # Calls take turns among them, since one layer's KV might stay in the GPU's cache.


@dataclass(frozen=True, slots=True)
class Setting:
    """All that decides which attention kernel is best."""

    device: str
    dtype: torch.dtype
    kv_dtype: KVDType
    shape: AttentionShape

    @property
    def capability(self) -> tuple[int, int]:
        """Triton's interpreter runs the code of every card."""
        return (9, 0) if self.device == "cpu" else torch.cuda.get_device_capability(self.device)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)


class AttentionCase:
    """`streams` chunks from `start` to `end`, whose first `shared` tokens are in the same pages."""

    def __init__(
        self,
        setting: Setting,
        tuning: Tuning,
        start: int,
        end: int,
        streams: int = 1,
        shared: int = 0,
    ) -> None:
        self._device, self._rows = setting.device, end - start
        shape = replace(setting.shape, layers=min(setting.shape.layers, LAYERS))
        tables = shuffled_tables(streams, end, shared)
        self._pools = {FULL: _random_pool(setting, shape, tables, end)}
        tokens, checked = np.zeros(self._rows, np.int32), min(self._rows, CHECKED_ROWS)
        self._batch = Batch.of([Chunk(tokens, start, pages, checked) for pages in tables])
        metadata = metadata_on(self._device, self._batch, self._pools)
        self._operations = TritonOperations(metadata, self._pools, tuning)
        size = streams * self._rows, shape.heads * shape.head_dim
        self._queries = torch.randn(size, dtype=setting.dtype, device=self._device)
        self._layers = [Attention(FULL, n, shape.head_dim**-0.5) for n in range(shape.layers)]
        # Each pair of a query and a token that it sees takes two multiplies and two additions.
        self.flops = 4 * self._queries.numel() * (start + end + 1) // 2

    def run(self, calls: int) -> None:
        for call in range(calls):
            self._operations.attend(self._queries, self._layers[call % len(self._layers)])

    def error(self) -> float:
        layer, pool = self._layers[0], self._pools[FULL]
        if not pool.is_fp8:
            pool = KVPool(pool.shape, pool.storage[:, :1].float())
        exact = ReferenceOperations(self._batch, {FULL: pool}, self._device)
        actual = self._operations.attend(self._queries, layer).float()
        queries, actual = exact.keep_sampled(self._queries.float(), actual)
        return relative_error(actual, exact.attend(queries, layer))


def shuffled_tables(sequences: int, tokens: int, shared: int = 0) -> Indices:
    """Page tables as in a pool that has been in use. They agree for `shared` tokens."""
    common = shared // PAGE_TOKENS
    own = -(-tokens // PAGE_TOKENS) - common
    pages = np.random.default_rng(0).permutation(common + sequences * own).astype(np.int32)
    prefixes = np.tile(pages[:common], (sequences, 1))
    return np.hstack([prefixes, pages[common:].reshape(sequences, own)])


def _random_pool(setting: Setting, shape: AttentionShape, tables: Indices, end: int) -> KVPool:
    """Slots past the sequences' end hold NaN, which no result may show."""
    backend = ReferenceBackend(setting.dtype, setting.device, setting.kv_dtype)
    pool = backend.new_pool(shape, int(tables.max()) + 1)
    for layer in pool.storage.unbind(1):
        noise = torch.randn(layer.shape, dtype=setting.dtype, device=setting.device)
        noise[tables[:, -1].tolist(), :, (end - 1) % PAGE_TOKENS + 1 :] = torch.nan
        layer.copy_(to_e4m3(noise) if pool.is_fp8 else noise)
    return pool
