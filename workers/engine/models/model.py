"""A loaded model: chunks of tokens in, logits out, with KV kept in a paged pool."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from kernels import Backend, Batch, Chunk, DType, KVPool, select_backend
from workers.engine.models.checkpoint import Checkpoint
from workers.engine.models.config import ModelConfig, read_config
from workers.engine.models.families import FAMILIES


class Model:
    """It runs one step at a time."""

    def __init__(
        self, config: ModelConfig, checkpoint: Checkpoint, backend: Backend[Any, Any]
    ) -> None:
        self.config = config
        self.backend = backend.description
        self._backend = backend
        network = FAMILIES[config.architecture](config, checkpoint, backend)
        self._step = backend.compile(network.forward)

    def new_pool(self, pages: int) -> KVPool:
        return self._backend.new_pool(self.config.attention, pages)

    def forward(self, chunks: Sequence[Chunk], pool: KVPool) -> Tensor:
        """Store the chunks' KV, and return float32 logits [chunks that want them, vocabulary].

        A layer stores every chunk's KV before any chunk attends, so a chunk may read pages
        that another chunk of the same step writes.
        """
        batch = Batch.of(chunks)
        # Kernels index memory with these unchecked.
        if batch.tokens.min() < 0 or batch.tokens.max() >= self.config.vocab_size:
            raise ValueError(f"Token ids must lie between 0 and {self.config.vocab_size - 1}.")
        if batch.page_tables.min() < 0 or batch.page_tables.max() >= pool.pages:
            raise ValueError(f"Page numbers must lie between 0 and {pool.pages - 1}.")
        if pool.shape != self.config.attention:
            raise ValueError("This pool belongs to another model.")
        return self._step(batch, pool)


def load_model(
    folder: Path | str, *, dtype: DType = "auto", threads: int, device: str | None = None
) -> Model:
    """Load onto `device`: by default a GPU if there is one, or else the CPU."""
    config = read_config(folder)
    checkpoint = Checkpoint(Path(folder))
    return Model(config, checkpoint, select_backend(dtype, threads, device))
