"""Read named tensors from a folder's safetensors files, whole or sharded."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from workers.engine.models.errors import ModelError


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        for path in _weight_files(folder):
            with _opened(path) as file:
                self._files |= dict.fromkeys(file.keys(), path)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            raise ModelError(
                f"The weights in {self._folder} lack the tensor {name}; download the model again."
            )
        # One mapping per tensor: it goes when the tensor does, so the file is never all resident.
        with _opened(self._files[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise ModelError(
                f"The tensor {name} has shape {list(tensor.shape)} where config.json implies "
                f"{list(shape)}; check that both come from the same model."
            )
        if not tensor.is_floating_point() or tensor.element_size() < 2:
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
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{path} cannot be read ({error}); download the model again.") from error
