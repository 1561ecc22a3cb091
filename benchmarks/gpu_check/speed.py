"""Time attention against flash attention and memory bandwidth, and a whole model's first token."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu_check.rig import Rig, page_tables, pools_for, slots_of
from kernels import FULL, Attention, AttentionShape, Batch, Chunk
from kernels.gpu.operations import TritonOperations
from kernels.gpu.plan import lay_out, upload

PREFILL_COLUMNS = ("Model", "Tokens", "Ours, ms", "Flash attention, ms", "Share of its speed")
DECODE_COLUMNS = ("Model", "Streams", "Context", "GB/s of KV", "GB/s of a copy", "Share")
MODEL_COLUMNS = ("Model", "Tokens", "Cold, ms", "Cached, ms", "From host, ms", "Decode, tok/s")

LAYERS = 8  # Timed together: one layer's KV might stay in the GPU's cache.

Rows = Iterator[tuple[str, ...]]


def prefill_attention(rig: Rig, name: str) -> Rows:
    shape = rig.models[name].attention()
    for tokens in rig.contexts:
        ours = _attention_seconds(rig, shape, 1, 0, tokens)
        flash = _flash_seconds(rig, shape, tokens)
        yield name, f"{tokens:,}", _ms(ours), _ms(flash), f"{flash / ours:.0%}"


def decode_attention(rig: Rig, name: str) -> Rows:
    shape = rig.models[name].attention()
    source = torch.empty(1 << (20 if rig.device == "cpu" else 30), device=rig.device)
    copy = partial(torch.empty_like(source).copy_, source)
    bandwidth = 2 * source.nbytes / rig.seconds(copy)
    token_bytes = 2 * shape.kv_heads * shape.head_dim * getattr(torch, rig.dtype).itemsize
    for streams, context in ((1, rig.contexts[-1]), (rig.streams, rig.contexts[0])):
        seconds = _attention_seconds(rig, shape, streams, context - 1, context)
        ours = streams * context * token_bytes / seconds
        rates = f"{ours / 1e9:,.0f}", f"{bandwidth / 1e9:,.0f}", f"{ours / bandwidth:.0%}"
        yield name, str(streams), f"{context:,}", *rates


def first_token(rig: Rig, name: str) -> Rows:
    model = rig.model(rig.models[name])
    tables = page_tables(1, max(rig.contexts))
    pools = pools_for(model, tables)
    prefill, pool = partial(rig.prefill, model, pools, tables[0]), pools[FULL]

    def from_host(cached: int, end: int) -> Callable[[], None]:
        parts = np.array_split(slots_of(tables[0], cached), -(-cached // rig.chunk_tokens))
        saved = [(slots, pool.read(slots)) for slots in parts]

        def run() -> None:
            for slots, rows in saved:
                pool.write(slots, rows)
            prefill(cached, end)

        return run

    for tokens in rig.contexts:
        cached = tokens - rig.new_tokens
        cold = replace(rig, rounds=1).seconds(partial(prefill, 0, tokens))
        warm = rig.seconds(partial(prefill, cached, tokens))
        loaded = rig.seconds(from_host(cached, tokens))
        decode = rig.seconds(partial(prefill, tokens - 1, tokens))
        yield name, f"{tokens:,}", _ms(cold), _ms(warm), _ms(loaded), f"{1 / decode:,.0f}"


def _attention_seconds(
    rig: Rig, shape: AttentionShape, streams: int, start: int, end: int
) -> float:
    """For one layer."""
    layers = min(LAYERS, shape.layers)
    tables = page_tables(streams, end)
    pool = rig.triton().new_pool(replace(shape, layers=layers), tables.size)
    pool.storage.normal_()
    batch = Batch.of([Chunk(np.zeros(end - start, np.int32), start, pages) for pages in tables])
    ops = TritonOperations(upload(lay_out(batch, {FULL: pool}), rig.device), {FULL: pool})
    queries = pool.storage.new_empty(len(batch.tokens), shape.heads * shape.head_dim).normal_()

    def run() -> None:
        for layer in range(layers):
            ops.attend(queries, Attention(FULL, layer, shape.head_dim**-0.5))

    return rig.kernel_seconds(run) / layers


def _flash_seconds(rig: Rig, shape: AttentionShape, tokens: int) -> float:
    q, k, v = (
        torch.randn(1, heads, tokens, shape.head_dim, device=rig.device).to(
            getattr(torch, rig.dtype)
        )
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
    )

    def run() -> None:
        for _ in range(LAYERS):
            scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return rig.kernel_seconds(run) / LAYERS


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.2f}"
