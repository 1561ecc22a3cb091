"""Opens a fleet's database for a command on its machine, whether the fleet runs or not."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from click import ClickException

from ace_fleet.data_folder import DataFolder
from ace_fleet.environment import require_secret, setting, start_django


@contextmanager
def opened_database(folder: DataFolder) -> Iterator[None]:
    """Opens DATABASE_URL or the folder's database. Refuses another secret or a later schema."""
    os.environ["ACE_DATA_DIR"] = str(folder.path)
    os.environ["ACE_SECRET_KEY"] = setting("ACE_SECRET_KEY") or folder.secret() or ""
    require_secret()
    start_django()
    from django.db import Error, connection

    from fleet.db.schema import Schema
    from fleet.maintenance.bootstrap import BootstrapError, refuse_another_secret

    try:
        if too_new := Schema(connection).too_new:
            raise ClickException(too_new)
        refuse_another_secret()
        yield
    except BootstrapError as error:
        raise ClickException(str(error)) from None
    except Error as error:
        raise ClickException(
            f"The database in {where(folder)} failed, and no row was changed: "
            f"{' '.join(str(error).split())}. If it is damaged, restore a backup into an empty one."
        ) from None
    finally:
        connection.close()


@contextmanager
def existing_fleet(folder: DataFolder) -> Iterator[None]:
    nothing = ClickException(
        f"No fleet can be read in {where(folder)}. Pass the --data-dir that `ace-fleet up` was "
        "given, or set DATABASE_URL and ACE_SECRET_KEY as for `ace-fleet control`."
    )
    if not (setting("DATABASE_URL") or os.access(folder.database, os.R_OK)):
        raise nothing
    with opened_database(folder):
        from fleet.maintenance.backup import holds_a_fleet

        if not holds_a_fleet():
            raise nothing
        yield


def where(folder: DataFolder) -> str:
    return "DATABASE_URL" if setting("DATABASE_URL") else str(folder.path)
