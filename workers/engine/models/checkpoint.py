"""Read named tensors from a folder's safetensors files, whole or sharded."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ace_kernels.quantization import Weight, dequantize
from workers.engine.models.errors import ModelError
from workers.engine.models.fp8 import SCALE_SUFFIXES, read_scaling
from workers.engine.models.settings import Settings

# What is read from an open file stays resident, so a file is opened anew after this many bytes.
# Not for each tensor: that parses the header, which lists thousands of them if there are experts.
BYTES_PER_OPENING = 32 << 20


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._fp8 = read_scaling(Settings.read(folder))
        self._files: dict[str, Path] = {}
        for path in _weight_files(folder):
            with _explained(path):
                file: Any = safe_open(path, framework="pt")
            self._files |= dict.fromkeys(file.keys(), path)
        self._open: dict[Path, Any] = {}
        self._bytes_read = 0  # from the open files

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int) -> Tensor:
        return dequantize(self.matrix(name, *shape)).reshape(shape)

    def matrix(self, name: str, *shape: int) -> Weight:
        """An FP8 matrix stays FP8. A stack of matrices comes as the rows of one."""
        tensor = self._shaped(name, shape)
        scales = [name + suffix for suffix in SCALE_SUFFIXES if name + suffix in self]
        if tensor.dtype != torch.float8_e4m3fn or len(shape) == 1:
            if self._fp8 and scales:
                raise ModelError(
                    f"The tensor {name} has scales, but is {tensor.dtype} and not FP8; "
                    "use the checkpoint as it was published."
                )
            return _floats(name, tensor, 2).reshape(-1, shape[-1])
        if not (self._fp8 and scales):
            lack = "it has no scales" if self._fp8 else "config.json has no quantization_config"
            raise ModelError(f"The tensor {name} is FP8, but {lack}; download the model again.")
        return self._fp8.weight(name, tensor, _floats(scales[0], self._stored(scales[0]), 1))

    def integers(self, name: str, *shape: int) -> Tensor:
        return self._shaped(name, shape).long()

    def _shaped(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._stored(name)
        if tensor.shape != shape:
            raise ModelError(
                f"The tensor {name} has shape {list(tensor.shape)} where config.json implies "
                f"{list(shape)}; check that both come from the same model."
            )
        return tensor

    def _stored(self, name: str) -> Tensor:
        if name not in self._files:
            raise ModelError(
                f"The weights in {self._folder} lack the tensor {name}; download the model again."
            )
        path = self._files[name]
        with _explained(path):
            if path not in self._open:
                self._open[path] = safe_open(path, framework="pt")
            tensor: Tensor = self._open[path].get_tensor(name)
        self._bytes_read += tensor.nbytes
        if self._bytes_read >= BYTES_PER_OPENING:
            self._open, self._bytes_read = {}, 0
        return tensor


def _floats(name: str, tensor: Tensor, least_bytes: int) -> Tensor:
    if not tensor.is_floating_point() or tensor.element_size() < least_bytes:
        raise ModelError(f"The tensor {name} is {tensor.dtype}; use 16-bit or 32-bit floats.")
    return tensor


def _weight_files(folder: Path) -> list[Path]:
    """The files that transformers would read, or else every safetensors file."""
    whole = folder / "model.safetensors"
    if whole.exists():
        return [whole]
    index = folder / "model.safetensors.index.json"
    if index.exists():
        try:
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            if any(Path(shard).name != shard for shard in shards):
                raise ValueError("A shard lies outside the folder.")
            return sorted(folder / shard for shard in shards)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"{index} has no valid weight_map; download it again.") from error
    if files := sorted(folder.glob("*.safetensors")):
        return files
    raise ModelError(f"{folder} has no .safetensors file; other weight formats are not supported.")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{path} cannot be read ({error}); download the model again.") from error
