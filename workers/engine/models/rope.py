"""Rotary position frequencies, and the ways of stretching them over a longer context."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from workers.engine.models.errors import unsupported
from workers.engine.models.settings import LARGEST_COUNT, Settings, invalid
from workers.models.ace_support import ROPE_TYPES


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: tuple[float, ...]  # Radians per position, for each pair of a head's dimensions.
    magnitude: float = 1.0  # Scales both the rotated queries and the rotated keys.
    reach: int = 0  # The context length under YaRN, which max_position_embeddings often omits.

    @property
    def rotated_pairs(self) -> int:
        return sum(frequency > 0 for frequency in self.frequencies)

    def head_order(self) -> Tensor:
        """The checkpoint's dimension for each place in a head, under `read_partial_rope`.

        The kernels pair each dimension with the one half a head later. Queries and keys that are
        reordered alike keep their products.
        """
        dimensions = torch.arange(2 * len(self.frequencies))
        rotated, others = dimensions.tensor_split([2 * self.rotated_pairs])
        return torch.cat([rotated.view(2, -1), others.view(2, -1)], dim=1).flatten()


def read_rope(settings: Settings, head_dim: int) -> Rope:
    rope = _rope_settings(settings)
    if rope.number("partial_rotary_factor", 1) != 1:
        raise unsupported("Partial RoPE in this family", "a model that rotates whole heads")
    return _read(rope, head_dim)


def read_partial_rope(settings: Settings, head_dim: int) -> Rope:
    """For heads of which only a part rotates. The other pairs get a frequency of zero."""
    rope = _rope_settings(settings)
    rotated = int(head_dim * rope.number("partial_rotary_factor", 1))
    if rotated % 2 or not 0 < rotated <= head_dim:
        raise invalid(f"RoPE needs an even part of a head of {head_dim}, not {rotated}")
    part = _read(rope, rotated)
    return replace(part, frequencies=part.frequencies + (0.0,) * ((head_dim - rotated) // 2))


def _rope_settings(settings: Settings) -> Settings:
    """transformers 4 writes `rope_theta` and `rope_scaling`; 5 writes `rope_parameters`."""
    nested = "rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters"
    return settings.section(nested).over(settings.values)


def _read(rope: Settings, head_dim: int) -> Rope:
    kind = rope.text("rope_type", rope.text("type", "default"))
    if kind not in ROPE_TYPES:
        raise unsupported(
            f"The RoPE type {kind!r}", f"a model with one of: {', '.join(ROPE_TYPES)}"
        )
    theta = rope.number("rope_theta", 10_000)
    if theta <= 1:
        raise invalid(f"rope_theta must be above 1, not {theta}")
    plain = 1.0 / theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    blended = torch.lerp(plain / _factor(rope), plain, _KEPT[kind](rope, plain).clamp(0, 1))
    frequencies = tuple(blended.tolist())
    if kind != "yarn":
        return Rope(frequencies)
    reach = min(int(_trained_length(rope) * _factor(rope)), LARGEST_COUNT)
    return Rope(frequencies, _yarn_magnitude(rope), reach)


def _trained_length(rope: Settings) -> int:
    return rope.count("original_max_position_embeddings", rope.count("max_position_embeddings"))


def _factor(rope: Settings) -> float:
    return rope.number("factor", rope.count("max_position_embeddings") / _trained_length(rope))


def _llama3(rope: Settings, plain: Tensor) -> Tensor:
    """Blend by the number of turns that a wave makes in the trained length."""
    low, high = rope.number("low_freq_factor", 1), rope.number("high_freq_factor", 4)
    if high <= low:
        raise invalid(f"high_freq_factor must be above low_freq_factor, not {high} and {low}")
    return (_trained_length(rope) * plain / (2 * math.pi) - low) / (high - low)


def _yarn(rope: Settings, plain: Tensor) -> Tensor:
    """Blend by a pair's index, between the pairs that make `beta_fast` and `beta_slow` turns."""

    def pair_that_makes(turns: float) -> float:
        wavelength = _trained_length(rope) / (2 * math.pi * turns)
        return len(plain) * math.log(wavelength, rope.number("rope_theta", 10_000))

    first = pair_that_makes(rope.number("beta_fast", 32))
    last = pair_that_makes(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    return 1 - (torch.arange(len(plain)) - first) / (last - first or 0.001)


def _yarn_magnitude(rope: Settings) -> float:
    growth = 0.1 * math.log(max(_factor(rope), 1))
    usual = 1 + growth
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        usual = (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return rope.number("attention_factor", usual)


# How much of its plain frequency each pair keeps. The rest of it is slowed by `factor`.
_KEPT: dict[str, Callable[[Settings, Tensor], Tensor]] = {
    "default": lambda _, plain: torch.ones_like(plain),
    "linear": lambda _, plain: torch.zeros_like(plain),
    "llama3": _llama3,
    "yarn": _yarn,
}
