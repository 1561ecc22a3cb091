"""The quantized weight formats, defined once in torch for every back end.

Each pads a row with zeros to whole groups of 32 inputs.

- `int8`: a value is a whole number from -127 to 127, and each group has a float16 scale.
- `mxfp4`: as in the OCP Microscaling Formats specification, version 1.0. A value is an E2M1 float,
  two to a byte with the earlier in the low half. A group's scale is E8M0: 2 ** (byte - 127).
- `fp8`: a value is an E4M3 float, held as a byte. A float32 scale spans a whole row, or in a
  checkpoint that was quantized by block, a few groups.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

Quantization = Literal["none", "int8", "mxfp4", "fp8"]
KVDType = Literal["auto", "fp8"]  # FP8 keys and values are E4M3 floats with no scale.

GROUP = 32
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # By code. Adding 8 negates one.
E2M1_LARGEST_EXPONENT = 2
E8M0_BIAS = 127
E8M0_NAN = 255
E4M3_LARGEST = 448.0
FP8_BLOCK = 128  # The inputs that share a scale in published checkpoints.

_BATCH_WEIGHTS = 1 << 18  # Weights rounded at a time, so that temporaries fit the CPU's cache.


@dataclass(frozen=True, slots=True)
class Quantized:
    format: Quantization
    values: Tensor  # [rows, groups * 32] bytes, or half as many for mxfp4
    scales: Tensor  # [rows, spans]
    inputs: int  # A row's length without its padding.
    span_groups: int = 1  # The groups that share a scale.

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.inputs

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        return replace(self, values=self.values[rows], scales=self.scales[rows])

    def to(self, device: str) -> "Quantized":
        return replace(self, values=self.values.to(device), scales=self.scales.to(device))

    def float_scales(self) -> Tensor:
        """The scale of each group, as float32 [rows, groups]."""
        if self.format == "mxfp4":
            powers = torch.exp2(self.scales.float() - E8M0_BIAS)
            return powers.masked_fill(self.scales == E8M0_NAN, torch.nan)
        repeated = self.scales.float().repeat_interleave(self.span_groups, dim=1)
        return repeated[:, : _groups(self.inputs)].contiguous()


# A matrix, [outputs, inputs], as a checkpoint holds it.
Weight = Tensor | Quantized


def quantized_bytes(rows: int, inputs: int, quantization: Quantization) -> int:
    """The size of a matrix's values and scales. For fp8, that is with a scale for each block."""
    if quantization == "fp8":
        return rows * (_groups(inputs) * GROUP + 4 * -(-inputs // FP8_BLOCK))
    group_bytes = {"int8": GROUP + 2, "mxfp4": GROUP // 2 + 1}[quantization]
    return rows * _groups(inputs) * group_bytes


def format_of(weight: Weight, quantization: Quantization) -> Quantization:
    """The format that a weight is packed in: one that is quantized already keeps its own."""
    return weight.format if isinstance(weight, Quantized) else quantization


def quantize(weight: Weight, quantization: Quantization) -> Quantized:
    """Round a weight, unless it is quantized. A NaN or an infinity turns its span to NaN."""
    if isinstance(weight, Quantized):
        return weight
    if quantization not in _ROUNDINGS:
        raise ValueError(f"Weights can be quantized to int8, mxfp4 or fp8, not {quantization!r}.")
    inputs = weight.shape[1]
    parts = []
    for rows in torch.split(weight, max(_BATCH_WEIGHTS // inputs, 1)):
        padded = functional.pad(rows.float(), (0, -inputs % GROUP))
        parts.append(_ROUNDINGS[quantization](padded.view(len(rows), -1, GROUP)))
    values, scales = (torch.cat(column) for column in zip(*parts, strict=True))
    span_groups = _groups(inputs) // scales.shape[1]
    return Quantized(quantization, values.flatten(1), scales, inputs, span_groups)


def fp8_weight(values: Tensor, scales: Tensor, span: int) -> Weight:
    """From E4M3 values, and [rows, spans] scales that each cover `span` inputs.

    Spans that cut through groups cannot be packed, so such a weight is widened.
    """
    inputs, codes = values.shape[1], values.view(torch.uint8)
    if span % GROUP and span < inputs:
        return from_e4m3(codes) * scales.float().repeat_interleave(span, dim=1)[:, :inputs]
    padded = functional.pad(codes, (0, -inputs % GROUP))
    return Quantized("fp8", padded, scales.float().contiguous(), inputs, _groups(min(span, inputs)))


def stack(parts: Sequence[Weight]) -> Weight:
    """The parts' rows as one weight. It is widened unless all parts have one format."""
    if len(parts) == 1:
        return parts[0]
    quantized = [part for part in parts if isinstance(part, Quantized)]
    if len(quantized) < len(parts) or len({(q.format, q.span_groups) for q in quantized}) > 1:
        return torch.cat([dequantize(part) for part in parts])
    values, scales = [q.values for q in quantized], [q.scales for q in quantized]
    return replace(quantized[0], values=torch.cat(values), scales=torch.cat(scales))


def scaled(weight: Weight, factor: float) -> Weight:
    """A checkpoint's weight times a number, with no more rounding than float32's."""
    if factor == 1:
        return weight
    if isinstance(weight, Quantized) and weight.format == "fp8":
        return replace(weight, scales=weight.scales * factor)
    return dequantize(weight).float() * factor


def dequantize(quantized: Weight) -> Tensor:
    """The float32 weight that a quantized one stands for. A plain one is returned as it is."""
    if isinstance(quantized, Tensor):
        return quantized
    values = quantized.values
    if quantized.format == "fp8":
        values = from_e4m3(values)
    if quantized.format == "mxfp4":
        magnitudes = torch.tensor(E2M1_MAGNITUDES, device=values.device)
        codes = torch.stack([values & 15, values >> 4], dim=-1)
        values = torch.cat([magnitudes, -magnitudes])[codes.int()]
    scales = quantized.float_scales()
    groups = values.reshape(*scales.shape, GROUP) * scales[..., None]
    return groups.flatten(1)[:, : quantized.inputs]


def to_e4m3(x: Tensor) -> Tensor:
    """The bytes of the nearest E4M3 floats. What is too large becomes the largest."""
    return x.clamp(-E4M3_LARGEST, E4M3_LARGEST).to(torch.float8_e4m3fn).view(torch.uint8)


def from_e4m3(codes: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return codes.view(torch.float8_e4m3fn).to(dtype)


def _groups(inputs: int) -> int:
    return -(-inputs // GROUP)


def _to_fp8(groups: Tensor) -> tuple[Tensor, Tensor]:
    scales = (groups.abs().amax(dim=(1, 2)) / E4M3_LARGEST).clamp_(min=1e-30)
    return to_e4m3(groups / scales[:, None, None]), scales[:, None]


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


_ROUNDINGS = {"int8": _to_int8, "mxfp4": _to_mxfp4, "fp8": _to_fp8}
