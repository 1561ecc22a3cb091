"""Load a model's folder onto the fastest back end that computes it correctly."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args

from ace_kernels import DType, select_backend
from ace_kernels.quantization import KVDType, Quantization
from ace_kernels.selection import Needs
from workers.engine.models.checkpoint import Checkpoint
from workers.engine.models.config import ModelConfig
from workers.engine.models.families import FAMILIES, read_config
from workers.engine.models.model import Model
from workers.engine.models.self_check import error_against_reference


def read_checkpoint_config(folder: Path | str) -> ModelConfig:
    """The config as the weights correct it: like transformers, ties no head that differs."""
    config = read_config(folder)
    family = FAMILIES[config.architecture]
    if config.tied_embeddings and family.has_own_head(config, Checkpoint(Path(folder))):
        return replace(config, tied_embeddings=False)
    return config


def load_model(
    folder: Path | str,
    *,
    dtype: DType = "auto",
    quantization: Quantization = "none",
    kv_dtype: KVDType = "auto",
    threads: int,
    device: str | None = None,
) -> Model:
    """Load onto `device`: by default a GPU if there is one, or else the CPU."""
    if quantization not in (known := get_args(Quantization)):
        raise ValueError(
            f"The quantization must be one of {', '.join(known)}, not {quantization!r}."
        )
    if kv_dtype not in get_args(KVDType):
        raise ValueError(f"The KV dtype must be auto or fp8, not {kv_dtype!r}.")
    config = read_checkpoint_config(folder)
    matrices = config.matrix_format(quantization)
    needs = Needs(matrices, kv_dtype, config.attention(), config.rare_operations)
    dtype = config.safe_dtype(dtype, device)
    checkpoint = Checkpoint(Path(folder))
    self_check = partial(error_against_reference, config, quantization, kv_dtype=kv_dtype)
    backend = select_backend(dtype, threads, device, self_check, needs)
    return Model(config, checkpoint, backend, quantization)
