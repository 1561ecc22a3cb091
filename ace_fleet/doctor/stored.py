"""Checks of what a fleet stores: its secret, and its database with its migrations."""

import os
from collections.abc import Generator

from click import ClickException

from ace_fleet.data_folder import DataFolder
from ace_fleet.database import opened_database, where
from ace_fleet.doctor.findings import Finding, fail, ok, refused, warn
from ace_fleet.environment import require_secret, setting
from bus.secret import Secret

_FEWEST_DISTINCT_CHARACTERS = 8


def secret(folder: DataFolder | None) -> Generator[Finding, None, Secret | None]:
    """Checks and returns the secret: ACE_SECRET_KEY, or else the one in `folder`."""
    given = setting("ACE_SECRET_KEY")
    text = given or (folder and folder.secret())
    if not text:
        if folder and not folder.database.exists():
            yield ok("secret", "`up` will generate one.")
        else:
            fix = "Set it to the fleet's secret. For a new fleet: openssl rand -hex 32"
            yield fail("secret", "ACE_SECRET_KEY is not set.", fix)
        return None
    os.environ["ACE_SECRET_KEY"] = text
    try:
        found = require_secret()
    except ClickException as error:
        yield refused("secret", error.message)
        return None
    if folder and not given and (file := folder.path / "secret_key").stat().st_mode & 0o077:
        yield warn("secret", f"Other users may read {file}.", f"chmod 600 {file}")
    elif len(set(text)) < _FEWEST_DISTINCT_CHARACTERS:
        fix = "Before the fleet holds anything, begin again with: openssl rand -hex 32"
        yield warn("secret", "It is easy to guess.", fix)
    else:
        yield ok("secret", "From ACE_SECRET_KEY." if given else "From the data folder.")
    return found


def database(folder: DataFolder) -> Generator[Finding, None, None]:
    if not (setting("DATABASE_URL") or folder.database.exists()):
        yield ok("database", f"The first start will make one in {folder.path}.")
        return
    try:
        with opened_database(folder):
            from django.db import connection

            from fleet.db.schema import Schema

            yield ok("database", f"{connection.display_name} in {where(folder)} takes the secret.")
            schema = Schema(connection)
    except ClickException as error:
        yield refused("database", error.message)
        return
    if schema.pending and schema.latest:
        fix = "Run `ace-fleet backup`, then start the fleet: it applies them."
        yield warn("migrations", f"{len(schema.pending)} are not applied yet.", fix)
    else:
        yield ok("migrations", "All applied." if schema.latest else "The first start applies them.")
