"""Compare whole models, their graphs and their load-backs with plain torch in float32."""

import torch
from torch import Tensor

from ace_kernels import STATE
from ace_kernels.gpu.attention_case import shuffled_tables
from ace_kernels.gpu.features import tolerance
from ace_kernels.pools import synchronize
from ace_kernels.reference import ReferenceBackend, relative_error
from workers.engine.gpu_check.rig import Formats, Rig, Rows, pools_for, require_agreement, slots_of
from workers.engine.models import Model

COLUMNS = ("Model", "Formats", "Self-check", "At full width", "After a load-back")
LAYERS = 8  # Enough for each model to have every kind.


def rows(rig: Rig, name: str, formats: Formats) -> Rows:
    config = rig.models[name].with_layers(rig.models[name].layers[:LAYERS])
    exact = ReferenceBackend(torch.float32, rig.device, formats.kv_dtype)
    expected, _ = _logits(rig, rig.model(config, formats, exact))
    backend, problems = rig.backend(config, formats)
    actual, reloaded = _logits(rig, rig.model(config, formats, backend))
    error, same = relative_error(actual, expected), torch.equal(reloaded, actual)
    self_check = "not run" if rig.device == "cpu" else "FALLS BACK" if problems else "passed"
    yield name, str(formats), self_check, f"{error:.1e}", "the same bits" if same else "OTHER BITS"
    if problems:
        raise ArithmeticError("; ".join(problems))
    require_agreement(error, tolerance(rig.setting(config, formats.kv_dtype), backend.tuning))
    if not same:
        raise ArithmeticError(f"a load-back moved logits by {relative_error(reloaded, actual):.1e}")


def _logits(rig: Rig, model: Model) -> tuple[Tensor, Tensor]:
    """The logits of a short prefill and a decode: on a prefix, and on its copy via the host."""
    cached = rig.sizes.context
    end = cached + rig.sizes.new_tokens
    tables = shuffled_tables(2, end + 1)
    pools = pools_for(model, tables)

    def continued(sequence: int) -> Tensor:
        spans = ((cached, end), (end, end + 1))
        return torch.cat([rig.prefill(model, pools, tables[sequence], *span) for span in spans])

    rig.prefill(model, pools, tables[0], 0, cached)
    here, there = (
        {name: [0] if name == STATE else slots_of(t, cached) for name in pools} for t in tables
    )
    saved = {
        name: torch.from_numpy(pool.host_rows(len(here[name]))).copy_(pool.read(here[name]))
        for name, pool in pools.items()
    }
    in_place = continued(0)
    for name, pool in pools.items():
        synchronize(pool.storage.view(torch.uint8).fill_(0xFF))  # NaN in every format.
        pool.write(there[name], saved[name])
    return in_place, continued(1)
