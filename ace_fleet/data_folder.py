"""The folder in which `up` keeps its database, its secret, and credentials not yet shown."""

import fcntl
import json
import os
import secrets
from pathlib import Path

from click import ClickException
from platformdirs import user_data_path

from ace_fleet.environment import setting


def default_data_dir() -> Path:
    return Path(setting("ACE_DATA_DIR") or user_data_path("ace-fleet"))


class DataFolder:
    """Locked for as long as this object lives, so that two fleets never share one."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (self.path / "up.lock").open("a")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ClickException(
                f"Another `ace-fleet up` is using {self.path}. Stop it, or pass another --data-dir."
            ) from None
        except OSError as error:
            raise ClickException(
                f"Cannot keep data in {self.path}: {error.strerror}. Pass another --data-dir."
            ) from None
        self._secret = self.path / "secret_key"
        self._unshown = self.path / "unshown_credentials.json"
        self._secret_is_new = False

    def secret_key(self) -> str:
        if not self._secret.exists():
            _write_private(self._secret, secrets.token_hex(32) + "\n")
            self._secret_is_new = True
        return self._secret.read_text(encoding="utf-8-sig").strip()

    def discard_new_secret_key(self) -> None:
        """The database turned out to belong to a secret that is kept elsewhere."""
        if self._secret_is_new:
            self._secret.unlink()

    def hold_credentials(self, new: dict[str, str]) -> dict[str, str]:
        """Returns these and earlier ones: a start that fails must not swallow the only copy."""
        held: dict[str, str] = (
            json.loads(self._unshown.read_text()) if self._unshown.exists() else {}
        )
        if new:
            held |= new
            _write_private(self._unshown, json.dumps(held))
        return held

    def forget_credentials(self) -> None:
        self._unshown.unlink(missing_ok=True)


def _write_private(path: Path, text: str) -> None:
    draft = path.with_suffix(".draft")
    draft.touch(mode=0o600)
    with draft.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
