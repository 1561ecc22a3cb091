"""Check a back end against the reference on a miniature of the model, before using it."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ace_kernels import PAGE_TOKENS, STATE, WINDOW, Backend, Chunk
from ace_kernels.batch import Indices
from ace_kernels.quantization import KVDType, Quantization
from ace_kernels.reference import ReferenceBackend, relative_error
from workers.engine.models.config import ModelConfig
from workers.engine.models.model import Model
from workers.engine.models.random_tensors import RandomTensors

VOCABULARY, HIDDEN, INNER, WINDOW_TOKENS = 80, 96, 160, 40
EXPERTS, CHOSEN, EXPERT_INNER = 6, 4, 48

# Each step's chunks, as (sequence, tokens, logits). A long prefill, a short one beside a decode,
# and two decodes in a row: on a GPU, all but the first replay a graph.
STEPS = (
    ((0, 270, 2), (1, 5, 1)),
    ((0, 1, 1), (1, 20, 3)),
    ((0, 1, 1), (1, 1, 1)),
    ((1, 1, 1), (0, 1, 1)),
)
PAGES = 18  # For each sequence.
# In a last step, this many more sequences decode on the first one's prefix, which they read once.
BRANCHES, SHARED_PAGES = 9, 16


def error_against_reference(
    config: ModelConfig,
    quantization: Quantization,
    backend: Backend[Any, Any],
    kv_dtype: KVDType = "auto",
) -> float:
    small = miniature(config)
    tensors = RandomTensors(biases=True, norm_offset=config.norm_offset, fp8=config.fp8)
    actual, expected = (
        _logits(Model(small, tensors, each, quantization))
        for each in (backend, ReferenceBackend(kv_dtype=kv_dtype))
    )
    return relative_error(actual, expected)


def miniature(config: ModelConfig) -> ModelConfig:
    """Narrow, with a layer or two of each kind, but with the heads that the model's kernels see."""
    kinds = tuple(dict.fromkeys(config.layers))
    config = config.with_layers((*kinds, kinds[0]))
    shapes = dict(config.shapes)
    if config.window:
        shapes[WINDOW] = replace(config.attention(WINDOW), window=WINDOW_TOKENS)
    experts = config.experts and replace(
        config.experts,
        count=EXPERTS,
        chosen=CHOSEN,
        size=EXPERT_INNER,
        shared_size=min(config.experts.shared_size, INNER),
        dense_layers=frozenset(),
    )
    return replace(
        config,
        experts=experts,
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=INNER,
        shapes=shapes,
        # Every block must weigh enough in the logits for an error in it to show.
        attention_scale=config.attention().head_dim ** -0.5,
        embedding_scale=min(config.embedding_scale, 2.0),
        residual_scale=1.0,
    )


def _logits(model: Model) -> Tensor:
    slots = dict.fromkeys(model.config.shapes, (2 * PAGES + BRANCHES) * PAGE_TOKENS)
    pools = model.new_pools(slots | {STATE: 2 + BRANCHES})
    random = np.random.default_rng(0)
    tables = random.permutation(2 * PAGES).astype(np.int32).reshape(2, PAGES)
    lengths, rows = [0, 0], []
    for step in STEPS:
        chunks = []
        for sequence, count, logits in step:
            tokens = random.integers(VOCABULARY, size=count, dtype=np.int32)
            chunks.append(
                model.chunk(tokens, lengths[sequence], tables[sequence], logits, sequence)
            )
            lengths[sequence] += count
        rows.append(model.forward(chunks, pools).cpu())
    branches = [_branch(model, tables[0], number) for number in range(BRANCHES)]
    return torch.cat([*rows, model.forward(branches, pools).cpu()])


def _branch(model: Model, trunk: Indices, number: int) -> Chunk:
    pages = np.array([*trunk[:SHARED_PAGES], 2 * PAGES + number], np.int32)
    chunk = model.chunk(np.array([number], np.int32), SHARED_PAGES * PAGE_TOKENS, pages, 1)
    return replace(chunk, state=chunk.state and (0, 2 + number))
