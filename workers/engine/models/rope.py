"""Rotary position frequencies, and the ways of stretching them over a longer context."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from workers.engine.models.errors import unsupported
from workers.engine.models.settings import LARGEST_COUNT, Settings, invalid


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: tuple[float, ...]  # Radians per position, for each pair of a head's dimensions.
    magnitude: float = 1.0  # Scales both the rotated queries and the rotated keys.
    reach: int = 0  # The context length under YaRN, which max_position_embeddings often omits.


def read_rope(settings: Settings, head_dim: int) -> Rope:
    """transformers 4 writes `rope_theta` and `rope_scaling`; 5 writes `rope_parameters`."""
    nested = "rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters"
    rope = settings.section(nested).over(settings.values)
    kind = rope.text("rope_type", rope.text("type", "default"))
    if kind not in _KEPT:
        # "dynamic" and "longrope" change with a sequence's length, which would outdate cached keys.
        raise unsupported(f"The RoPE type {kind!r}", f"a model with one of: {', '.join(_KEPT)}")
    if rope.number("partial_rotary_factor", 1) != 1:
        raise unsupported("Partial RoPE", "a model that rotates whole heads")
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
