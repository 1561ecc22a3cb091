"""Hold the kernels, the graphs and the copies to the host to plain torch in float32."""

from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.gpu_check.rig import Rig, page_tables, pools_for, slots_of
from kernels import STATE
from kernels.quantization import Quantization
from kernels.reference import ReferenceBackend
from kernels.selection import TOLERANCES
from workers.engine.models import Model
from workers.engine.models.trial import error_against_reference, relative_error

COLUMNS = ("Model", "Weights", "Start-up trial", "At full width", "After a load-back")
LAYERS = 8  # Enough for each model to have every kind.


def rows(rig: Rig, name: str, quantization: Quantization) -> Iterator[tuple[str, ...]]:
    config = rig.models[name].with_layers(rig.models[name].layers[:LAYERS])
    exact = ReferenceBackend(torch.float32, rig.device)
    expected, _ = _logits(rig, rig.model(config, quantization, exact))
    actual, reloaded = _logits(rig, rig.model(config, quantization))
    errors = [relative_error(logits, expected) for logits in (actual, reloaded)]
    # The trial's 300 rows would take the interpreter minutes.
    trial = (
        None if rig.device == "cpu" else error_against_reference(config, quantization, rig.triton())
    )
    yield name, quantization, *("not run" if e is None else f"{e:.1e}" for e in (trial, *errors))
    if not all(error <= TOLERANCES[rig.dtype] for error in (trial or 0, *errors)):
        raise ArithmeticError(f"an error is above {TOLERANCES[rig.dtype]}")


def _logits(rig: Rig, model: Model) -> tuple[Tensor, Tensor]:
    """Of a short prefill and a decode: after a prefix, and after its copy through the host."""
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
    saved = {name: pool.read(here[name]) for name, pool in pools.items()}
    in_place = continued(0)
    for name, pool in pools.items():
        pool.storage.fill_(torch.nan)
        pool.write(there[name], saved[name])
    return in_place, continued(1)
