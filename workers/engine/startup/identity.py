"""Identify a model by its files' contents, so that another model's KV is never reused."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from workers.engine.errors import StartupError

MAX_READERS = 8


def weights_digest(folder: Path) -> str:
    """Hashes the config and all weights, since a fine-tune may differ in a single tensor."""
    files = [folder / "config.json", *sorted(folder.glob("*.safetensors"))]
    with ThreadPoolExecutor(MAX_READERS) as readers:
        return hashlib.sha256(b"".join(readers.map(_digest, files))).hexdigest()


def _digest(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise StartupError(f"{path} cannot be read ({error.strerror}); fetch it again.") from error
