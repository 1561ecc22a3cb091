"""Recognise the FP8 checkpoints that are published, and refuse other quantized forms by name.

In both forms, `x.weight` holds E4M3 floats, and a tensor beside it holds their factors: one for
the whole matrix, for each row or for each block. A matrix without factors was left in 16 bits.
"""

from dataclasses import dataclass

from torch import Tensor

from ace_kernels.quantization import Weight, fp8_weight
from workers.engine.models.errors import ModelError, unsupported
from workers.engine.models.settings import Settings, invalid

# Qwen's and DeepSeek's name, then that of compressed-tensors. Both are multiplied, not divided by.
SCALE_SUFFIXES = ("_scale_inv", "_scale")


@dataclass(frozen=True, slots=True)
class Fp8Scaling:
    blocks: tuple[tuple[int, int], ...] = ()  # The [rows, inputs] that config.json names, if any.

    def weight(self, name: str, values: Tensor, scales: Tensor) -> Weight:
        """A matrix, or a stack of them as one, from its values and their factors."""
        if not scales.float().isfinite().all():
            raise ModelError(f"A scale of {name} is not a finite number; download the model again.")
        *_, rows, inputs = values.shape
        matrices = values.numel() // (rows * inputs)
        for height, span in (*self.blocks, (1, inputs), (rows, inputs)):
            grid = (*values.shape[:-2], -(-rows // height), -(-inputs // span))
            if [n for n in scales.shape if n > 1] == [n for n in grid if n > 1]:
                blocks = scales.float().reshape(matrices, *grid[-2:])
                by_row = blocks.repeat_interleave(min(height, rows), dim=1)[:, :rows]
                return fp8_weight(values.flatten(0, -2), by_row.flatten(0, 1), span)
        raise ModelError(
            f"The scales of {name} have shape {list(scales.shape)}, which config.json does not "
            f"imply for {list(values.shape)}; check that both come from the same model."
        )


def read_scaling(settings: Settings) -> Fp8Scaling | None:
    """None for a checkpoint that is not quantized."""
    section = settings.section("quantization_config")
    if not section.values:
        return None
    method = section.text("quant_method", "an unnamed method")
    if method == "fp8":
        for key in ("fmt", "expert_dtype", "store_dtype"):
            if section.text(key, "fp8") not in ("fp8", "e4m3"):
                raise _refusal(f"fp8 with {key} {section.text(key)}")
        return Fp8Scaling(_block(section, "weight_block_size"))
    if method != "compressed-tensors":
        raise _refusal(method)
    return _compressed_tensors(section)


def _compressed_tensors(section: Settings) -> Fp8Scaling | None:
    method = section.text("quant_method")
    for key in ("transform_config", "sparsity_config"):
        if section.section(key).values and section.section(key).text("format", "") != "dense":
            raise _refusal(f"{method} with a {key}")
    groups = section.section("config_groups")
    blocks: list[tuple[int, int]] = []
    for name in groups.values:
        weights = groups.section(name).section("weights")
        kind = f"{weights.text('type', 'int')}{weights.count('num_bits', 8)}"
        strategy = weights.text("strategy", "tensor")
        if kind != "float8" or strategy not in ("tensor", "channel", "block"):
            raise _refusal(f"{method} ({kind} by {strategy})")
        if not weights.flag("symmetric", True):
            raise _refusal(f"{method} ({kind} with zero points)")
        blocks += _block(weights, "block_structure")
    return Fp8Scaling(tuple(blocks)) if groups.values else None


def _block(settings: Settings, key: str) -> tuple[tuple[int, int], ...]:
    match settings.values.get(key):
        case None:
            return ()
        case [int(rows), int(inputs)] if rows > 0 and inputs > 0:
            return ((rows, inputs),)
    raise invalid(f"{key} must be two whole numbers above zero")


def _refusal(form: str) -> ModelError:
    return unsupported(
        f"A checkpoint that is already quantized with {form:.80}",
        "its FP8 version, or its 16-bit original with --quantization",
    )
