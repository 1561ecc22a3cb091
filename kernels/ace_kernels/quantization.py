"""The quantized weight formats, defined once in torch for every back end.

Both cut each row into groups of 32 inputs that share a scale, padding the last with zeros.

- `int8`: a value is a whole number from -127 to 127, and a scale is a float16.
- `mxfp4`: as in the OCP Microscaling Formats specification, version 1.0. A value is an E2M1 float,
  two to a byte with the earlier in the low half. A scale is E8M0: 2 to the power (byte - 127).
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

Quantization = Literal["none", "int8", "mxfp4"]

GROUP = 32
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # By code. Adding 8 negates one.
E2M1_LARGEST_EXPONENT = 2
E8M0_BIAS = 127
E8M0_NAN = 255

_BATCH_WEIGHTS = 1 << 18  # Weights rounded at a time, so that temporaries fit the CPU's cache.


@dataclass(frozen=True, slots=True)
class Quantized:
    format: Quantization
    values: Tensor  # int8 [rows, groups * 32], or for mxfp4, uint8 [rows, groups * 16]
    scales: Tensor  # float16 [rows, groups], or for mxfp4, uint8
    inputs: int  # A row's length without its padding.

    def float_scales(self) -> Tensor:
        if self.format == "int8":
            return self.scales.float()
        powers = torch.exp2(self.scales.float() - E8M0_BIAS)
        return powers.masked_fill(self.scales == E8M0_NAN, torch.nan)


def quantized_bytes(rows: int, inputs: int, quantization: Quantization) -> int:
    """The size of a matrix's values and scales."""
    group_bytes = {"int8": GROUP + 2, "mxfp4": GROUP // 2 + 1}[quantization]
    return rows * -(-inputs // GROUP) * group_bytes


def quantize(weight: Tensor, quantization: Quantization) -> Quantized:
    """Round an [outputs, inputs] weight. A NaN or an infinity turns its group to NaN."""
    if quantization not in _ROUNDINGS:
        raise ValueError(f"Weights can be quantized to int8 or mxfp4, not {quantization!r}.")
    inputs = weight.shape[1]
    parts = []
    for rows in torch.split(weight, max(_BATCH_WEIGHTS // inputs, 1)):
        padded = functional.pad(rows.float(), (0, -inputs % GROUP))
        parts.append(_ROUNDINGS[quantization](padded.view(len(rows), -1, GROUP)))
    values, scales = (torch.cat(column) for column in zip(*parts, strict=True))
    return Quantized(quantization, values.flatten(1), scales, inputs)


def dequantize(quantized: Quantized) -> Tensor:
    """The float32 [outputs, inputs] weight that a quantized one stands for."""
    values = quantized.values
    if quantized.format == "mxfp4":
        magnitudes = torch.tensor(E2M1_MAGNITUDES, device=values.device)
        codes = torch.stack([values & 15, values >> 4], dim=-1)
        values = torch.cat([magnitudes, -magnitudes])[codes.int()]
    groups = values.reshape(*quantized.scales.shape, GROUP) * quantized.float_scales()[..., None]
    return groups.flatten(1)[:, : quantized.inputs]


def _to_int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    exact = groups.abs().amax(dim=-1) / 127
    scales = exact.half()
    # Rounded up, so that nothing is clipped even where float16 is coarse.
    scales = (scales.view(torch.int16) + (scales < exact)).view(torch.float16)
    values = (groups / scales[..., None]).round_().nan_to_num_(0).to(torch.int8)
    return values, scales


def _to_mxfp4(groups: Tensor) -> tuple[Tensor, Tensor]:
    magnitudes = groups.abs()
    peaks = magnitudes.amax(dim=-1)
    # A float32's exponent field is floor(log2) with the same bias as E8M0's.
    scales = ((peaks.view(torch.int32) >> 23) - E2M1_LARGEST_EXPONENT).clamp_(0, E8M0_NAN)
    x = magnitudes.mul_(torch.exp2(E8M0_BIAS - scales.float())[..., None])
    # The code as a function of the magnitude is three lines, each less steep than the last.
    # Rounding it to even rounds the mantissa to even, and the last code takes all that is larger.
    codes = torch.minimum(torch.minimum(2 * x, x.round() + 2), (x / 2).round_() + 4).round_()
    codes = codes.nan_to_num_(0).clamp_(max=7).to(torch.uint8) + 8 * groups.signbit().byte()
    scales = scales.masked_fill_(~peaks.isfinite(), E8M0_NAN).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales


_ROUNDINGS = {"int8": _to_int8, "mxfp4": _to_mxfp4}
