"""Time the model without an engine: a first token cold, cached and from the host, and a decode."""

from functools import partial

import torch

from ace_kernels import FULL
from ace_kernels.gpu.attention_case import shuffled_tables
from workers.engine.gpu_check.rig import Formats, Rig, Rows, milliseconds, pools_for, slots_of

COLUMNS = ("Formats", "Tokens", "Cold, ms", "Cached, ms", "From host, ms", "Decode, tok/s")

PIECE_BYTES = 8 << 20  # As an engine copies them.


def rows(rig: Rig, formats: Formats) -> Rows:
    model = rig.model(rig.timed, formats, rig.backend(rig.timed, formats)[0])
    tokens, cached = rig.sizes.context + rig.sizes.new_tokens, rig.sizes.context
    tables = shuffled_tables(1, tokens)
    pools = pools_for(model, tables)
    prefill, pool = partial(rig.prefill, model, pools, tables[0]), pools[FULL]
    cold = rig.seconds(partial(prefill, 0, tokens), rounds=1)
    warm = rig.seconds(partial(prefill, cached, tokens))

    slots, host = slots_of(tables[0], cached), torch.from_numpy(pool.host_rows(cached))
    size = PIECE_BYTES // pool.slot_bytes
    pieces = [slice(start, start + size) for start in range(0, cached, size)]
    for piece in pieces:
        host[piece] = pool.read(slots[piece])

    def from_host() -> None:
        for piece in pieces:
            pool.write(slots[piece], host[piece])
        prefill(cached, tokens)

    times = map(milliseconds, (cold, warm, rig.seconds(from_host)))
    decode = rig.seconds(partial(prefill, tokens - 1, tokens))
    yield str(formats), f"{tokens:,}", *times, f"{1 / decode:,.0f}"
