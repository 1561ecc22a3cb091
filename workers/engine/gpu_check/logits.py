"""Compare whole models, their graphs and their load-backs with plain torch in float32."""

import torch
from torch import Tensor

from ace_kernels import STATE
from ace_kernels.pools import synchronize
from ace_kernels.quantization import Quantization
from ace_kernels.reference import ReferenceBackend, relative_error
from workers.engine.gpu_check.rig import Rig, Rows, page_tables, pools_for, slots_of
from workers.engine.models import Model
from workers.engine.models.self_check import error_against_reference

COLUMNS = ("Model", "Weights", "Self-check", "At full width", "After a load-back")
LAYERS = 8  # Enough for each model to have every kind.


def rows(rig: Rig, name: str, quantization: Quantization) -> Rows:
    config = rig.models[name].with_layers(rig.models[name].layers[:LAYERS])
    exact = ReferenceBackend(torch.float32, rig.device)
    expected, _ = _logits(rig, rig.model(config, quantization, exact))
    actual, reloaded = _logits(rig, rig.model(config, quantization))
    error, same = relative_error(actual, expected), torch.equal(reloaded, actual)
    self_check = None
    if rig.device != "cpu":  # The self-check would take the interpreter minutes.
        self_check = error_against_reference(config, quantization, rig.triton())
    shown = "not run" if self_check is None else f"{self_check:.1e}"
    yield name, quantization, shown, f"{error:.1e}", "the same bits" if same else "OTHER BITS"
    rig.require_agreement(error, self_check or 0)
    if not same:
        raise ArithmeticError(f"a load-back moved logits by {relative_error(reloaded, actual):.1e}")


def _logits(rig: Rig, model: Model) -> tuple[Tensor, Tensor]:
    """The logits of a short prefill and a decode: on a prefix, and on its copy via the host."""
    cached = rig.contexts[0]
    end = cached + rig.new_tokens
    tables = page_tables(2, end + 1)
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
        synchronize(pool.storage.fill_(torch.nan))
        pool.write(there[name], saved[name])
    return in_place, continued(1)
