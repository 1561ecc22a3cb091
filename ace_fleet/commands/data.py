"""`backup`, `restore` and `reset-password`. They run where the database can be reached."""

import secrets
import sys
from pathlib import Path

import click

from ace_fleet.commands import options
from ace_fleet.data_folder import DataFolder
from ace_fleet.database import existing_fleet

_data_dir = options.data_dir("That of `up`. DATABASE_URL and ACE_SECRET_KEY come first.")


@click.command()
@click.argument("file", type=click.Path(path_type=Path), default=".")
@_data_dir
@click.option("--no-secret", is_flag=True, help="Leave out the secret that `up` generated.")
def backup(file: Path, data_dir: Path, no_secret: bool) -> None:
    """Write all that the fleet stores to one file, even while it runs.

    If FILE is a folder, or left out, the backup gets a dated name.
    """
    from ace_fleet.backup import actions

    actions.back_up(DataFolder(data_dir), file, with_secret=not no_secret)


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@_data_dir
@click.option("--discard-current", is_flag=True, help="Keep no backup of what is replaced.")
def restore(file: Path, data_dir: Path, discard_current: bool) -> None:
    """Replace all that the fleet stores with a backup: all of it, or none."""
    from ace_fleet.backup import actions

    actions.restore(DataFolder(data_dir), file, keep_current=not discard_current)


@click.command("reset-password")
@click.argument("user", default="admin", callback=options.text)
@_data_dir
@click.option("--password-stdin", is_flag=True, help="Read the password, and generate none.")
def reset_password(user: str, data_dir: Path, password_stdin: bool) -> None:
    """Give USER (admin) a new password, and end their logins."""
    if password_stdin:
        line = sys.stdin.buffer.readline(8192)
        password = line.decode("utf-8-sig", "replace").rstrip("\r\n")
    else:
        password = secrets.token_hex(10)
    with existing_fleet(DataFolder(data_dir)):
        from fleet.maintenance.passwords import Refused, set_password

        try:
            set_password(user, password)
        except Refused as error:
            raise click.ClickException(str(error)) from None
    click.echo(f"The password of {user} is " + ("changed." if password_stdin else password))
