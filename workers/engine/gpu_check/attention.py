"""Attention alone: its error, and its speed against flash attention and memory bandwidth."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ace_kernels import FULL, Attention, AttentionShape, Batch, Chunk, KVPool
from ace_kernels.gpu.metadata import metadata_on
from ace_kernels.gpu.operations import TritonOperations
from ace_kernels.reference import ReferenceOperations, relative_error
from workers.engine.gpu_check.rig import Rig, Rows, milliseconds, page_tables

PREFILL_COLUMNS = ("Model", "Tokens", "Error", "Ours, ms", "Flash, ms", "Share of its speed")
DECODE_COLUMNS = ("Model", "Streams", "Context", "Error", "GB/s of KV", "GB/s of a copy", "Share")

LAYERS = 8  # Timed together: one layer's KV might stay in the GPU's cache.
CHECKED_ROWS = 300  # The last of each chunk


def prefill(rig: Rig, name: str) -> Rows:
    shape = rig.models[name].attention()
    for tokens in rig.contexts:
        error, ours = _error_and_seconds(rig, shape, 1, 0, tokens)
        flash = _flash_seconds(rig, shape, tokens)
        times = milliseconds(ours), milliseconds(flash), f"{flash / ours:.0%}"
        yield name, f"{tokens:,}", f"{error:.1e}", *times
        rig.require_agreement(error)


def decode(rig: Rig, name: str) -> Rows:
    shape = rig.models[name].attention()
    source = torch.empty(1 << (20 if rig.device == "cpu" else 30), device=rig.device)
    copy = partial(torch.empty_like(source).copy_, source)
    bandwidth = 2 * source.nbytes / rig.seconds(copy)
    token_bytes = 2 * shape.kv_heads * shape.head_dim * getattr(torch, rig.dtype).itemsize
    for streams, context in ((1, rig.contexts[-1]), (rig.streams, rig.contexts[0])):
        error, seconds = _error_and_seconds(rig, shape, streams, context - 1, context)
        ours = streams * context * token_bytes / seconds
        rates = f"{ours / 1e9:,.0f}", f"{bandwidth / 1e9:,.0f}", f"{ours / bandwidth:.0%}"
        yield name, str(streams), f"{context:,}", f"{error:.1e}", *rates
        rig.require_agreement(error)


def _error_and_seconds(
    rig: Rig, shape: AttentionShape, streams: int, start: int, end: int
) -> tuple[float, float]:
    """For one layer. A random model's logits would hide an error over so long a context."""
    layers = [Attention(FULL, n, shape.head_dim**-0.5) for n in range(min(LAYERS, shape.layers))]
    tables, tokens = page_tables(streams, end), np.zeros(end - start, np.int32)
    pool = rig.triton().new_pool(replace(shape, layers=len(layers)), tables.size)
    pool.storage.normal_()
    checked = min(len(tokens), CHECKED_ROWS)
    batch = Batch.of([Chunk(tokens, start, pages, checked) for pages in tables])
    ops = TritonOperations(
        metadata_on(rig.device, batch, {FULL: pool}), {FULL: pool}, rig.triton().tuning
    )
    queries = pool.storage.new_empty(len(batch.tokens), shape.heads * shape.head_dim).normal_()

    exact_pool = KVPool(shape, pool.storage[:, :1].float())
    exact = ReferenceOperations(batch, {FULL: exact_pool}, rig.device)
    kept, actual = exact.keep_sampled(queries.float(), ops.attend(queries, layers[0]).float())
    error = relative_error(actual, exact.attend(kept, layers[0]))

    def run() -> None:
        for layer in layers:
            ops.attend(queries, layer)

    return error, rig.kernel_seconds(run) / len(layers)


def _flash_seconds(rig: Rig, shape: AttentionShape, tokens: int) -> float:
    dtype = getattr(torch, rig.dtype)
    q, k, v = (
        torch.randn(1, heads, tokens, shape.head_dim, dtype=dtype, device=rig.device)
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
    )
    run = partial(scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return rig.kernel_seconds(run)
