"""The folders in which a worker's engines keep their disk tiers from one start to the next."""

import hashlib
import logging
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from bus.catalog import Placement
from bus.runtimes import ACE
from bus.secret import Secret

log = logging.getLogger(__name__)


def has_disk_tier(placement: Placement) -> bool:
    return placement.runtime == ACE and placement.options.disk_kv_tokens > 0


class KvFolders:
    """One worker's disk tiers. Other workers and other fleets may share the data folder."""

    def __init__(self, data_dir: Path, worker: str, secret: Secret) -> None:
        self._data_dir = data_dir
        self._root = data_dir / "kv" / _folder_name(worker, secret.derive("kv folder"))

    def make(self, placement: Placement) -> Path:
        """Creates an engine's folder. It holds users' tokens, so only its owner may read it."""
        folder = self._root / _folder_name(placement.name)
        for each in (self._data_dir, self._root.parent, self._root, folder):
            each.mkdir(0o700, parents=True, exist_ok=True)
        return folder

    def keep_only(self, placements: Iterable[Placement]) -> None:
        """Deletes all other disk tiers: a flush cannot reach one that no engine has open."""
        wanted = {_folder_name(each.name) for each in placements if has_disk_tier(each)}
        try:
            for folder in self._root.glob("*"):
                if folder.name not in wanted:
                    shutil.rmtree(folder)
        except OSError as error:
            log.warning("Cannot remove a disk tier that is no longer used: %s", error)


def _folder_name(name: str, salt: bytes = b"") -> str:
    """Turns any text into a safe file name, with a hash to keep it unique."""
    readable = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:40]
    return f"{readable}-{hashlib.sha256(salt + name.encode()).hexdigest()[:12]}"
