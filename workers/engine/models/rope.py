"""Rotary position frequencies, from either spelling of a transformers config."""

import math
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from workers.engine.models.errors import ModelError

Positive = Annotated[float, msgspec.Meta(gt=0)]

ROPE_TYPES = ("default", "linear", "llama3")


class Rope(msgspec.Struct, frozen=True):
    rope_type: str = "default"
    rope_theta: Positive = 10_000.0
    partial_rotary_factor: float = 1.0
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Positive = 8192

    def frequencies(self, head_dim: int) -> Tensor:
        """Radians per position, for each pair of a head's dimensions."""
        plain: Tensor = 1.0 / self.rope_theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
        if self.rope_type == "default":
            return plain
        stretched = plain / self.factor
        if self.rope_type == "linear":
            return stretched
        # Llama 3 stretches the slow waves, keeps the fast ones, and blends those in between.
        turns = self.original_max_position_embeddings * plain / (2 * math.pi)
        kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return torch.lerp(stretched, plain, kept.clamp(0, 1))


def read_rope(config: dict[str, Any]) -> Rope:
    """transformers 4 writes `rope_theta` and `rope_scaling`; 5 writes `rope_parameters`."""
    nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
    fields = config | msgspec.convert(nested, dict[str, Any])
    fields = {name: value for name, value in fields.items() if value is not None}
    fields.setdefault("rope_type", fields.get("type", "default"))
    rope = msgspec.convert(fields, Rope)
    if rope.rope_type not in ROPE_TYPES:
        raise ModelError(
            f"The RoPE type {rope.rope_type!r} is not supported; "
            f"use a model with one of: {', '.join(ROPE_TYPES)}."
        )
    if rope.partial_rotary_factor != 1:
        raise ModelError("Partial RoPE is not supported; use a model that rotates whole heads.")
    return rope
