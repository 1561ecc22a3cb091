"""Reads a GGUF file's header from a stream. The `gguf` package needs the whole file on disk."""

import re
import struct
from pathlib import PurePath
from typing import IO, Any, NamedTuple

from workers.models.files import ModelFiles, UnreadableModel

MAX_HEADER_BYTES = 64 << 20

_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0", "")  # as llama.cpp chooses; "" matches any file

# By a header's key, without its architecture: the same setting in a config.json.
_SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "expert_count": "num_experts",
    "full_attention_interval": "full_attention_interval",
    "nextn_predict_layers": "num_nextn_predict_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "v_head_dim",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.sliding_window": "sliding_window",
    "rope.dimension_count": "qk_rope_head_dim",
    "ssm.conv_kernel": "conv_kernel",
    "ssm.group_count": "n_groups",
    "ssm.inner_size": "mamba_d_ssm",
    "ssm.state_size": "state_size",
}


class Header(NamedTuple):
    values: dict[str, Any]
    tensors: set[str]

    @property
    def architecture(self) -> str:
        return str(self.values.get("general.architecture", ""))

    def setting(self, key: str) -> Any:
        return self.values.get(f"{self.architecture}.{key}")

    def as_config(self) -> dict[str, Any]:
        config = {name: self.setting(key) for key, name in _SETTINGS.items()}
        config["model_type"] = self.architecture
        heads = config["num_key_value_heads"]
        if isinstance(heads, list):  # a hybrid's recurrent layers have none
            config["layer_types"] = ["attention" if count else "mamba" for count in heads]
            config["num_key_value_heads"] = next(filter(None, heads), None)
        return config


def choose_shards(files: ModelFiles, model: str) -> list[str]:
    """The files that llama.cpp loads for a path or a `repo[:quant]`, in order."""
    names = sorted(n for n in files.sizes if n.lower().endswith(".gguf") and "mmproj" not in n)
    if PurePath(model).name in names:
        matching = [PurePath(model).name]
    else:
        quant = model.partition(":")[2]
        tags = [re.escape(quant)] if quant else _DEFAULT_QUANTS
        matching = [n for tag in tags for n in names if re.search(f"{tag}[.-]", n, re.IGNORECASE)]
    if not matching:
        listed = ", ".join(names[:8]) or "no GGUF file"
        raise UnreadableModel(f"{model} names none of its files. It has {listed}.")
    return [name for name in names if _SHARD.sub("", name) == _SHARD.sub("", matching[0])]


def read_header(files: ModelFiles, name: str) -> Header:
    with files.open(name) as file:
        try:
            return _Parser(file).header()
        except (ValueError, KeyError, RecursionError):
            raise UnreadableModel(f"{name} is not a whole GGUF file. Get it again.") from None


class _Parser:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._left = MAX_HEADER_BYTES

    def header(self) -> Header:
        if self._read(4) != b"GGUF" or self._number("I") not in (2, 3):
            raise ValueError
        tensors, settings = self._number("Q"), self._number("Q")
        values = {self._string(): self._value(self._number("I")) for _ in range(settings)}
        return Header(values, {self._tensor_name() for _ in range(tensors)})

    def _tensor_name(self) -> str:
        name = self._string()
        self._read(8 * self._number("I") + 12)  # its dimensions, type and offset
        return name

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._number(_SCALARS[kind])
        kind, count = self._number("I"), self._number("Q")
        if kind not in _SCALARS:
            return [self._value(kind) for _ in range(count)]
        data = self._read(count * struct.calcsize(_SCALARS[kind]))
        return list(struct.unpack(f"<{count}{_SCALARS[kind]}", data))

    def _string(self) -> str:
        return self._read(self._number("Q")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._read(struct.calcsize(code)))[0]

    def _read(self, count: int) -> bytes:
        self._left -= count
        data = self._file.read(count) if self._left >= 0 else b""
        if len(data) < count:
            raise ValueError
        return data
