"""Read a model's config.json, and say how much memory the model will need."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

import kernels
from kernels import AttentionShape, DType
from workers.engine.models.errors import ModelError
from workers.engine.models.families import FAMILIES
from workers.engine.models.rope import Rope, read_rope

Count = Annotated[int, msgspec.Meta(gt=0)]


@dataclass(frozen=True, slots=True)
class ModelConfig:
    architecture: str
    vocab_size: int
    max_model_len: int
    hidden_size: int
    intermediate_size: int
    attention: AttentionShape
    rope: Rope
    norm_epsilon: float
    tied_embeddings: bool

    def weight_bytes(self, dtype: DType, device: str | None = None) -> int:
        """The size of the loaded matrices. Norms, biases and scales add well under 1%."""
        shape = self.attention
        attention = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
        layers = shape.layers * (attention + 3 * self.intermediate_size)
        embeddings = self.vocab_size * (1 if self.tied_embeddings else 2)
        return (layers + embeddings) * self.hidden_size * kernels.element_bytes(dtype, device)

    def kv_bytes_per_token(self, dtype: DType, device: str | None = None) -> int:
        return kernels.kv_bytes_per_token(self.attention, dtype, device)


class _Fields(msgspec.Struct):
    """The keys of config.json that matter here, with transformers' defaults."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    sliding_window: Count | None = None
    use_sliding_window: bool = True
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: str = "silu"
    quantization_config: dict[str, Any] | None = None


def read_config(folder: Path | str) -> ModelConfig:
    path = Path(folder) / "config.json"
    try:
        return _parse(msgspec.convert(json.loads(path.read_bytes()), dict[str, Any]))
    except (FileNotFoundError, NotADirectoryError):
        raise ModelError(
            f"{folder} has no config.json; give a folder that holds a Hugging Face model."
        ) from None
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ModelError(f"{path} is not a usable model config: {error}.") from error


def _parse(config: dict[str, Any]) -> ModelConfig:
    architecture = _architecture(config)
    fields = msgspec.convert(config, _Fields)
    if fields.quantization_config:
        raise ModelError("This checkpoint is already quantized; use its 16-bit or 32-bit original.")
    if fields.hidden_act not in ("silu", "swish"):
        raise ModelError(f"The activation {fields.hidden_act!r} is not supported, only silu.")
    # Within its window, sliding attention is full attention.
    window = fields.sliding_window if fields.use_sliding_window else None
    longest = fields.max_position_embeddings
    return ModelConfig(
        architecture=architecture,
        vocab_size=fields.vocab_size,
        max_model_len=min(longest, window or longest),
        hidden_size=fields.hidden_size,
        intermediate_size=fields.intermediate_size,
        attention=_attention_shape(fields),
        rope=read_rope(config),
        norm_epsilon=fields.rms_norm_eps,
        tied_embeddings=fields.tie_word_embeddings,
    )


def _architecture(config: dict[str, Any]) -> str:
    named = msgspec.convert(config.get("architectures") or [], list[str])
    model_type = str(config.get("model_type", "unnamed"))
    architecture = named[0] if named else f"{model_type.capitalize()}ForCausalLM"
    if architecture not in FAMILIES:
        raise ModelError(
            f"The architecture {architecture if named else model_type} is not supported; "
            f"use one of: {', '.join(FAMILIES)}."
        )
    return architecture


def _attention_shape(fields: _Fields) -> AttentionShape:
    heads = fields.num_attention_heads
    kv_heads = fields.num_key_value_heads or heads
    head_dim = fields.head_dim or fields.hidden_size // heads
    if heads % kv_heads:
        raise ValueError(f"{heads} attention heads cannot share {kv_heads} KV heads evenly")
    if head_dim % 2 or head_dim == 0:
        raise ValueError(f"RoPE needs an even head size, not {head_dim}")
    return AttentionShape(fields.num_hidden_layers, heads, kv_heads, head_dim)
