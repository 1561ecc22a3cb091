"""The folder in which `up` keeps its database, its secret, and credentials not yet shown."""

import fcntl
import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import msgspec
import psutil
from click import ClickException
from platformdirs import user_data_path

from ace_fleet.environment import setting
from bus.encoding import decoded

FORMAT = 1  # of the folder's layout; the database and the disk tiers carry their own


def default_data_dir() -> Path:
    return Path(setting("ACE_DATA_DIR") or user_data_path("ace-fleet"))


class Running(msgspec.Struct, frozen=True):
    """How other commands reach the `up` that has the folder."""

    url: str
    redis_url: str
    pid: int
    started_at: float  # guards against pid reuse


class DataFolder:
    """The data folder. The constructor writes nothing, and refuses a later version's layout."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.database = path / "fleet.sqlite3"
        self.usage_reserve = path / "usage.reserve"
        self._secret_is_new = False
        found = self._read("format") or str(FORMAT)
        if found != str(FORMAT):
            raise ClickException(
                f"{path} has format {found[:20]}, and this version of ACE Fleet reads {FORMAT}. "
                "Install the version that wrote it, or pass another --data-dir."
            )

    def create(self) -> None:
        with self._explained():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not (setting("DATABASE_URL") or self.database.exists()):
                self.database.touch(0o600)  # the folder may be one that others can enter
        if not self._read("format"):
            self._write("format", str(FORMAT))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the folder against a second `up`. The lock is released when the process exits."""
        self.create()
        with self._explained():
            lock = (self.path / "up.lock").open("a")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ClickException(
                    f"Another `ace-fleet up` is using {self.path}. Stop it, or pass another "
                    "--data-dir."
                ) from None
            try:
                yield
            finally:
                (self.path / "running.json").unlink(missing_ok=True)

    def note_running(self, url: str, redis_url: str) -> None:
        running = Running(url, redis_url, os.getpid(), psutil.Process().create_time())
        self._write("running.json", msgspec.json.encode(running).decode())

    def running(self) -> Running | None:
        with suppress(msgspec.DecodeError, psutil.Error):
            noted = msgspec.json.decode(self._read("running.json") or "", type=Running)
            if abs(psutil.Process(noted.pid).create_time() - noted.started_at) < 5:
                return noted
        return None

    def secret(self) -> str | None:
        return self._read("secret_key")

    def keep_secret(self, secret: str) -> None:
        self._write("secret_key", secret)

    def new_secret(self) -> str:
        secret = secrets.token_hex(32)
        self.keep_secret(secret)
        self._secret_is_new = True
        return secret

    def discard_new_secret(self) -> None:
        """Deletes a secret that was just generated, when the database was made with another."""
        if self._secret_is_new:
            (self.path / "secret_key").unlink()

    def hold_credentials(self, new: dict[str, str]) -> dict[str, str]:
        """Saves credentials until shown, so that a failed start loses none. Returns them all."""
        held: dict[str, str] = json.loads(self._read("unshown_credentials.json") or "{}") | new
        if new:
            self._write("unshown_credentials.json", json.dumps(held))
        return held

    def forget_credentials(self) -> None:
        (self.path / "unshown_credentials.json").unlink(missing_ok=True)

    def _read(self, name: str) -> str | None:
        with self._explained(), suppress(FileNotFoundError):
            return decoded((self.path / name).read_bytes(), "replace").strip()
        return None

    def _write(self, name: str, text: str) -> None:
        with self._explained(), replacing(self.path / name) as file:
            file.write(f"{text}\n".encode())

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ClickException(
                f"Cannot keep data in {self.path}: {error.strerror}. Pass another --data-dir."
            ) from None


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yields a private temporary file, then syncs it and atomically renames it to `path`."""
    with tempfile.TemporaryDirectory(prefix=".ace-", dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.touch(0o600)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
