"""Find a model's files: in a folder, in the Hugging Face cache, or on the hub."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import HfApi, RepoFile, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm

from workers.engine.errors import StartupError
from workers.engine.text.vocabulary import TEMPLATE_FILES
from workers.models.files import explain_hub_error

ProgressCallback = Callable[[str, float], None]  # takes a status line and the fraction done

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_NEEDED = ("config.json", "tokenizer.json", "tokenizer_config.json")
_OPTIONAL = ("generation_config.json", "special_tokens_map.json", _INDEX, *TEMPLATE_FILES.values())
_SECONDS_BETWEEN_REPORTS = 0.3


class ModelSource:
    """Fetches in two steps, so that a model can be refused before its weights are downloaded."""

    def __init__(self, model: str, progress: ProgressCallback) -> None:
        self._model = model.strip()
        self._progress = progress
        self._weights_to_fetch: dict[str, int] = {}
        self._revision: str | None = None

    def fetch_description(self) -> Path:
        """The model's folder, with at least its config, tokenizer and template in it."""
        path = Path(self._model)
        with suppress(RuntimeError):  # no such user
            path = path.expanduser()
        if path.is_dir():
            return path
        if self._model.startswith(("/", ".", "~")) or path.exists():
            raise StartupError(f"{path} is not a folder; give a model's folder or its hub id.")
        self._model = self._model.removeprefix("https://huggingface.co/").rstrip("/")
        with self._explained():
            return self._cached() or self._download_description()

    def fetch_weights(self) -> None:
        download = _DownloadProgress(
            self._model, sum(self._weights_to_fetch.values()), self._progress
        )
        for name, size in self._weights_to_fetch.items():
            with self._explained():
                hf_hub_download(
                    self._model, name, revision=self._revision, tqdm_class=download.bar()
                )
            download.file_done(size)

    def _cached(self) -> Path | None:
        config = try_to_load_from_cache(self._model, "config.json")
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        whole = all((folder / name).exists() for name in (*_NEEDED, *_weight_names(folder)))
        return folder if whole else None

    def _download_description(self) -> Path:
        hub = HfApi()
        hub.model_info(self._model, timeout=10)  # Offline, the calls below would retry for long.
        listing = hub.list_repo_tree(self._model, recursive=True)
        sizes = {entry.path: entry.size for entry in listing if isinstance(entry, RepoFile)}
        if "config.json" not in sizes or not (_WEIGHTS in sizes or _INDEX in sizes):
            raise StartupError(
                f"{self._model} lacks config.json or {_WEIGHTS}; choose a model in that format."
            )
        self._progress(f"{self._model}: config and tokenizer", 0.0)
        folder = Path(hf_hub_download(self._model, "config.json")).parent
        self._revision = folder.name  # every file from one commit
        for name in sizes.keys() & {*_NEEDED, *_OPTIONAL}:
            hf_hub_download(self._model, name, revision=self._revision)
        self._weights_to_fetch = {name: sizes.get(name, 0) for name in _weight_names(folder)}
        return folder

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except StartupError:
            raise
        except Exception as error:  # which errors its HTTP library raises varies by version
            raise StartupError(explain_hub_error(self._model, error)) from error


class _DownloadProgress:
    """Turns the hub client's progress bars, of which a file may have two, into one rising count."""

    def __init__(self, model: str, total: int, progress: ProgressCallback) -> None:
        self._model = model
        self._total = max(total, 1)
        self._progress = progress
        self._earlier_files = self._shown = 0
        self._shown_at = 0.0

    def bar(self) -> type[tqdm]:
        download = self

        class Bar(tqdm):  # It draws nothing, since the engine starts with the hub's bars off.
            def update(self, n: float | None = 1) -> None:
                self.n += n or 0
                if time.monotonic() - download._shown_at >= _SECONDS_BETWEEN_REPORTS:
                    download._show(download._earlier_files + int(self.n))

        return Bar

    def file_done(self, size: int) -> None:
        self._earlier_files += size
        self._show(self._earlier_files)

    def _show(self, done: int) -> None:
        self._shown, self._shown_at = min(max(self._shown, done), self._total), time.monotonic()
        line = f"{self._model}: {self._shown / 1e6:,.0f} of {self._total / 1e6:,.0f} MB"
        self._progress(line, self._shown / self._total)


def _weight_names(folder: Path) -> list[str]:
    if (folder / _WEIGHTS).exists() or not (folder / _INDEX).exists():
        return [_WEIGHTS]
    return sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
