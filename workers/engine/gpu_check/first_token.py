"""Time a whole model's first token: cold, cached, and loaded back from host memory."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from ace_kernels import FULL
from ace_kernels.quantization import Quantization
from workers.engine.gpu_check.rig import Rig, Rows, milliseconds, page_tables, pools_for, slots_of

COLUMNS = ("Model", "Weights", "Tokens", "Cold, ms", "Cached, ms", "From host, ms", "Decode, tok/s")

PIECE_BYTES = 8 << 20  # As an engine copies them.


def rows(rig: Rig, name: str, quantization: Quantization) -> Rows:
    model = rig.model(rig.models[name], quantization)
    contexts = rig.contexts if quantization == "none" else rig.contexts[:1]
    tables = page_tables(1, max(contexts))
    pools = pools_for(model, tables)
    prefill, pool = partial(rig.prefill, model, pools, tables[0]), pools[FULL]

    def from_host(cached: int, end: int) -> Callable[[], None]:
        slots, host = slots_of(tables[0], cached), torch.from_numpy(pool.host_rows(cached))
        size = PIECE_BYTES // pool.slot_bytes
        pieces = [slice(start, start + size) for start in range(0, cached, size)]
        for piece in pieces:
            host[piece] = pool.read(slots[piece])

        def run() -> None:
            for piece in pieces:
                pool.write(slots[piece], host[piece])
            prefill(cached, end)

        return run

    for tokens in contexts:
        cached = tokens - rig.new_tokens
        cold = replace(rig, rounds=1).seconds(partial(prefill, 0, tokens))
        warm = rig.seconds(partial(prefill, cached, tokens))
        loaded = rig.seconds(from_host(cached, tokens))
        decode = rig.seconds(partial(prefill, tokens - 1, tokens))
        times = map(milliseconds, (cold, warm, loaded))
        yield name, quantization, f"{tokens:,}", *times, f"{1 / decode:,.0f}"
