"""Load a model's folder onto the fastest back end that computes it correctly."""

from functools import partial
from pathlib import Path
from typing import get_args

from ace_kernels import DType, select_backend
from ace_kernels.quantization import Quantization
from workers.engine.models.checkpoint import Checkpoint
from workers.engine.models.families import read_config
from workers.engine.models.model import Model
from workers.engine.models.self_check import error_against_reference


def load_model(
    folder: Path | str,
    *,
    dtype: DType = "auto",
    quantization: Quantization = "none",
    threads: int,
    device: str | None = None,
) -> Model:
    """Load onto `device`: by default a GPU if there is one, or else the CPU."""
    if quantization not in (known := get_args(Quantization)):
        raise ValueError(
            f"The quantization must be one of {', '.join(known)}, not {quantization!r}."
        )
    config = read_config(folder)
    checkpoint = Checkpoint(Path(folder))
    self_check = partial(error_against_reference, config, quantization)
    return Model(
        config, checkpoint, select_backend(dtype, threads, device, self_check), quantization
    )
