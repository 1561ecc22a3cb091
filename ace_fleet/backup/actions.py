"""Backs up and restores a fleet. All checks run before the first write."""

import os
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from click import ClickException, echo

from ace_fleet.backup import archive
from ace_fleet.data_folder import DataFolder
from ace_fleet.database import existing_fleet, opened_database
from ace_fleet.environment import require_secret, setting


def back_up(folder: DataFolder, target: Path, *, with_secret: bool) -> None:
    if target.is_dir():
        target /= _dated("ace-fleet")
    if target.exists() and not (target.is_file() and _may_replace(target)):
        raise ClickException(f"{target} exists, and is not a backup. Give another name.")
    enclosed = folder.secret() if with_secret and not setting("ACE_SECRET_KEY") else None
    with existing_fleet(folder):
        _write(target, enclosed)
    echo(f"Wrote {target} ({target.stat().st_size:,} bytes).")
    if enclosed:
        echo("It holds the fleet's secret: keep it as safe as the data folder.")
    else:
        echo("It does not hold ACE_SECRET_KEY, and cannot be restored without it.")


def restore(folder: DataFolder, source: Path, *, keep_current: bool) -> None:
    backup = archive.Archive(source)
    own_secret = setting("ACE_SECRET_KEY") or folder.secret()
    _adopt_secret(backup, own_secret)
    with TemporaryDirectory(prefix="ace-restore-") as scratch:
        database = backup.unpack(Path(scratch))
        if not (own_secret and setting("DATABASE_URL")):
            folder.create()
        with opened_database(folder):
            from fleet.maintenance.backup import TooNew, copy_in, holds_a_fleet

            if keep_current and holds_a_fleet():
                _keep_current(folder)
            if backup.secret and not own_secret:
                folder.keep_secret(backup.secret)
            try:
                copy_in(database, source.name)
            except TooNew:
                raise backup.too_new() from None
    echo(f"Restored the fleet as of {backup.manifest.made_at:%Y-%m-%d %H:%M:%S} UTC.")
    echo("Keys, tokens and passwords are as they were then: revoke again what was revoked since.")


def _adopt_secret(backup: archive.Archive, own_secret: str | None) -> None:
    secret = own_secret or backup.secret
    if not secret:
        raise ClickException(
            f"{backup.path} does not hold its fleet's secret. Set ACE_SECRET_KEY to it."
        )
    os.environ["ACE_SECRET_KEY"] = secret
    if not backup.is_signed_with(require_secret()):
        how = "with ACE_SECRET_KEY unset" if backup.secret else "with that fleet's ACE_SECRET_KEY"
        raise ClickException(
            f"{backup.path} is of a fleet with another secret, and nothing was changed. Restore "
            f"it into an empty --data-dir or database, {how}."
        )


def _keep_current(folder: DataFolder) -> None:
    folder.create()
    previous = folder.path / _dated("before-restore")
    _write(previous, None)
    echo(f"What this replaces is kept in {previous}.")


def _write(target: Path, enclosed_secret: str | None) -> None:
    from fleet.maintenance.backup import copy_out

    try:
        with TemporaryDirectory(prefix=".ace-backup-", dir=target.parent) as scratch:
            database = Path(scratch, "fleet.sqlite3").absolute()
            copy_out(database)
            archive.write(target, database, require_secret(), enclosed_secret)
    except OSError as error:
        raise ClickException(f"Cannot write {target}: {error.strerror}.") from None


def _may_replace(file: Path) -> bool:
    return not file.stat().st_size or archive.is_backup(file)


def _dated(stem: str) -> str:
    return f"{stem}-{datetime.now(UTC):%Y%m%d-%H%M%S}.zip"
