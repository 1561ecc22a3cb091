"""A config.json of any family, in which one setting goes by several names."""

import re
from dataclasses import dataclass
from typing import Any, Self

_LARGEST_COUNT = 2**31 - 1
_TEXT_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config")

_LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "vocab_size": 32000,
}
_GEMMA = {
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window_pattern": 6,
    "tie_word_embeddings": True,
    "vocab_size": 262_208,
}
# By model type: what a config may leave out, since transformers or llama.cpp knows it.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8},
    "gemma2": {"sliding_window_pattern": 2, "tie_word_embeddings": True},
    "gemma3": _GEMMA,
    "gemma3_text": _GEMMA,
    "gpt-oss": {"sliding_window_pattern": 2},
    "llama4_text": {"sliding_window_pattern": 4},
}


def as_word(value: object) -> str:
    """A name from a model's file, cut down to what can be shown and stored."""
    return re.sub(r"[^\w.-]", "", str(value)[:100], flags=re.ASCII)


@dataclass(frozen=True)
class Config:
    """A value of an unexpected type counts as absent: the engine is the judge of a config."""

    values: dict[str, Any]

    def of_language_model(self) -> Self:
        """A model that also reads images or sound keeps its language model's settings apart."""
        values = self.values
        for name in _TEXT_SECTIONS:
            values = values | type(self)(values).section(name).values
        given = {name: value for name, value in values.items() if value is not None}
        return type(self)(_DEFAULTS.get(str(values.get("model_type")), {}) | given)

    def count(self, *names: str) -> int:
        """The first of these settings that is a positive whole number, or else 0."""
        numbers = (n for n in map(self.values.get, names) if type(n) in (int, float))
        return next((int(n) for n in numbers if n and 1 <= n <= _LARGEST_COUNT), 0)

    def text(self, *names: str) -> str:
        texts = (self.values.get(name) for name in names)
        return next((text for text in texts if isinstance(text, str)), "")

    def word(self, *names: str) -> str:
        return as_word(self.text(*names))

    def items(self, *names: str) -> list[Any]:
        lists = (self.values.get(name) for name in names)
        return next((items for items in lists if isinstance(items, list)), [])

    def section(self, *names: str) -> Self:
        sections = (self.values.get(name) for name in names)
        return type(self)(next((each for each in sections if isinstance(each, dict)), {}))

    @property
    def architecture(self) -> str:
        return as_word(next(iter(self.items("architectures")), ""))

    @property
    def hidden(self) -> int:
        return self.count("hidden_size", "n_embd", "d_model", "dim")

    @property
    def heads(self) -> int:
        return self.count("num_attention_heads", "n_head", "n_heads")

    @property
    def head_dim(self) -> int:
        return self.count("head_dim", "kv_channels") or self.hidden // (self.heads or 1)

    @property
    def experts(self) -> int:
        return self.count("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts")

    @property
    def vocabulary_values(self) -> int:
        tables = 1 if self.values.get("tie_word_embeddings") else 2
        return tables * self.count("vocab_size") * self.hidden
