"""A model's files: in a folder, in the Hugging Face cache, or on the hub."""

import io
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from huggingface_hub import (
    HfApi,
    RepoFile,
    errors,
    get_session,
    hf_hub_url,
    hf_raise_for_status,
    try_to_load_from_cache,
)
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from bus.runtimes import is_path

MAX_FILES = 5_000
MAX_TEXT_BYTES = 32 << 20  # of a config or a template

_HUB_SECONDS = 10
_INDEX = "model.safetensors.index.json"


class UnreadableModel(Exception):
    """The message gives the cause and the way out. It never quotes a file."""


@dataclass(frozen=True)
class ModelFiles:
    model: str
    sizes: Mapping[str, int]  # by path within the model
    open: Callable[[str], AbstractContextManager[IO[bytes]]]

    def text(self, name: str) -> str:
        """Empty if there is no such file."""
        if name not in self.sizes:
            return ""
        if self.sizes[name] > MAX_TEXT_BYTES:
            raise UnreadableModel(f"{name} of {self.model} is over {MAX_TEXT_BYTES >> 20} MB.")
        with self.open(name) as file:
            return file.read(MAX_TEXT_BYTES).decode("utf-8-sig", errors="replace")

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        try:
            values = json.loads(self.text(name)) if name in self.sizes else {}
        except (ValueError, RecursionError):
            values = None
        if not isinstance(values, dict):
            raise UnreadableModel(f"{name} of {self.model} is not a JSON object. Get it again.")
        return values

    def weight_bytes(self) -> int:
        """The size of one copy of the weights: a repository may hold them in several formats."""
        top = {name: size for name, size in self.sizes.items() if "/" not in name}
        for prefix, suffix in (("model", ".safetensors"), ("", ".safetensors"), ("", ".bin")):
            sizes = [top[n] for n in top if n.startswith(prefix) and n.endswith(suffix)]
            if sizes:
                return sum(sizes)
        return 0


def find_files(model: str, token: str | None) -> ModelFiles:
    """`model` is a path, or a hub id that may end in `:quant`. Nothing is written to disk."""
    if is_path(model):
        return _on_disk(model)
    repo = model.partition(":")[0]
    with _explained(repo):
        return _cached(repo) or _on_hub(repo, token)


def _on_disk(model: str) -> ModelFiles:
    try:
        path = Path(model).expanduser()
        if path.is_dir():
            return _folder(model, path)
        if path.is_file() and path.suffix.lower() == ".gguf":
            return _folder(model, path.parent)
        exists = path.exists()
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UnreadableModel(f"{model} cannot be read: {cause}.") from None
    if exists:
        raise UnreadableModel(f"{model} is neither a folder nor a GGUF file. Give its folder.")
    raise UnreadableModel(f"There is no {model}. Give a path on the worker, or a hub id.")


def _folder(model: str, folder: Path) -> ModelFiles:
    @contextmanager
    def open_file(name: str) -> Iterator[IO[bytes]]:
        try:
            with (folder / name).open("rb") as file:
                yield file
        except OSError as error:
            raise UnreadableModel(f"{name} of {model} cannot be read: {error.strerror}.") from None

    files = (path for path in islice(folder.iterdir(), MAX_FILES) if path.is_file())
    return ModelFiles(model, {path.name: path.stat().st_size for path in files}, open_file)


def _cached(repo: str) -> ModelFiles | None:
    """A model that was downloaded whole needs no network."""
    config = try_to_load_from_cache(repo, "config.json")
    if not isinstance(config, str):
        return None
    files = _folder(repo, Path(config).parent)
    shards = set(files.json(_INDEX).get("weight_map", {}).values()) or {"model.safetensors"}
    return files if shards | {"tokenizer_config.json"} <= files.sizes.keys() else None


def _on_hub(repo: str, token: str | None) -> ModelFiles:
    hub = HfApi(token=token)
    revision = hub.model_info(repo, timeout=_HUB_SECONDS).sha  # offline, a listing retries for long
    listing = islice(hub.list_repo_tree(repo, recursive=True), MAX_FILES)
    sizes = {entry.path: entry.size for entry in listing if isinstance(entry, RepoFile)}
    return ModelFiles(repo, sizes, partial(_download, repo, revision, token))


@contextmanager
def _download(repo: str, revision: str | None, token: str | None, name: str) -> Iterator[IO[bytes]]:
    """Streams a file, so that reading a GGUF's header fetches no more than that."""
    url, headers = hf_hub_url(repo, name, revision=revision), build_hf_headers(token=token)
    with (
        _explained(repo),
        get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_HUB_SECONDS
        ) as reply,
    ):
        hf_raise_for_status(reply)
        yield io.BufferedReader(_ChunkReader(reply.iter_bytes()))


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except UnreadableModel:
        raise
    except Exception as error:  # which errors the hub's HTTP library raises varies by version
        raise UnreadableModel(explain_hub_error(repo, error)) from error


def explain_hub_error(model: str, error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated; accept its terms on huggingface.co and set HF_TOKEN."
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return (
            f"The model {model} is neither a folder nor on the Hugging Face hub; check its "
            "spelling, or set HF_TOKEN if it is private."
        )
    cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
    return (
        f"{model} could not be downloaded ({cause}); check the network and the free disk space, "
        "or give a model's folder."
    )
