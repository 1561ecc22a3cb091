"""A backup's file: a zip of a manifest, a SQLite database and, at times, the fleet's secret."""

import hashlib
import hmac
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import msgspec
from click import ClickException

from ace_fleet.data_folder import replacing
from ace_fleet.installation import DISTRIBUTION
from bus.secret import Secret

FORMAT = 1

_MANIFEST, _DATABASE, _SECRET = "ace-fleet-backup.json", "fleet.sqlite3", "secret_key"
_MAX_TEXT_BYTES = 65_536
# What zipfile raises for damaged headers and streams: it has no one class for them.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, RuntimeError, ValueError)


class _Versioned(msgspec.Struct):
    format: int


class Manifest(_Versioned):
    version: str
    made_at: datetime
    sha256: str  # of the database
    signature: str  # of that digest: only this fleet's secret makes it


def write(path: Path, database: Path, secret: Secret, enclosed_secret: str | None) -> None:
    digest = _digest(database)
    now = datetime.now(UTC).replace(microsecond=0)
    manifest = Manifest(FORMAT, version(DISTRIBUTION), now, digest, _sign(digest, secret))
    with (
        replacing(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        archive.writestr(_MANIFEST, msgspec.json.encode(manifest))
        archive.write(database, _DATABASE)
        if enclosed_secret:
            archive.writestr(_SECRET, enclosed_secret)


def is_backup(path: Path) -> bool:
    try:
        Archive(path)
    except ClickException:
        return False
    return True


class Archive:
    """Reads its three members by name, so no path in the file decides where anything is written."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as archive:
            manifest = _text(archive, _MANIFEST)
            if msgspec.json.decode(manifest, type=_Versioned).format > FORMAT:
                raise self.too_new()
            self.manifest = msgspec.json.decode(manifest, type=Manifest)
            self.secret = _text(archive, _SECRET) if _SECRET in archive.namelist() else None

    def too_new(self) -> ClickException:
        return ClickException(f"A later version of ACE Fleet made {self.path}. Restore with that.")

    def is_signed_with(self, secret: Secret) -> bool:
        expected = _sign(self.manifest.sha256, secret)
        return hmac.compare_digest(self.manifest.signature.encode(), expected.encode())

    def unpack(self, folder: Path) -> Path:
        """Returns the database, once it has proved to be the one that the manifest names."""
        with self._opened() as archive:
            size = archive.getinfo(_DATABASE).file_size
            if size > shutil.disk_usage(folder).free:
                raise ClickException(
                    f"Unpacking needs {size >> 20:,} MB in {folder.parent}. Make room, or set "
                    "TMPDIR to a folder that has it."
                )
            database = Path(archive.extract(_DATABASE, folder))
            if _digest(database) != self.manifest.sha256:
                raise zipfile.BadZipFile("the database does not match its checksum")
        return database

    @contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except (*_DAMAGE, msgspec.DecodeError, OSError) as error:
            raise ClickException(
                f"{self.path} is not a whole backup ({error}), and nothing was changed. Give a "
                "file that `ace-fleet backup` wrote, or copy it again."
            ) from None


def _text(archive: zipfile.ZipFile, name: str) -> str:
    with archive.open(name) as member:
        return member.read(_MAX_TEXT_BYTES).decode()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sign(digest: str, secret: Secret) -> str:
    return hmac.new(secret.derive("backup"), digest.encode(), "sha256").hexdigest()
