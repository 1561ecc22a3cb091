"""The `export` and `apply` commands and their flags."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import click


def _which_fleet(command: Callable[..., None]) -> Callable[..., None]:
    url = click.option("--url", help="A running fleet's console, reached with an API token.")
    token = click.option("--token", show_default="ACE_ADMIN_TOKEN", help="For --url.")
    data_dir = click.option(
        "--data-dir",
        type=click.Path(path_type=Path),
        show_default="that of `up`",
        help="Without --url: the fleet on this machine, which needs no token.",
    )
    return url(token(data_dir(command)))


@click.command()
@click.argument("file", type=click.File("wb", lazy=True), default="-")
@_which_fleet
def export(file: BinaryIO, **which: Any) -> None:
    """Write the configuration as YAML, without its secrets."""
    from ace_fleet.configuration import yaml_file
    from ace_fleet.configuration.fleets import find_fleet

    text = yaml_file.write(find_fleet(**which).export())  # a failed export leaves FILE alone
    file.write(text)


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option("--dry-run", is_flag=True, help="Show the differences, and change nothing.")
@click.option("--prune", is_flag=True, help="Delete what the file's sections leave out.")
@_which_fleet
def apply(file: BinaryIO, dry_run: bool, prune: bool, **which: Any) -> None:
    """Make the configuration match a YAML file: all of it, or none."""
    from ace_fleet.configuration import report, yaml_file
    from ace_fleet.configuration.fleets import Refused, find_fleet

    name = getattr(file, "name", "<stdin>")
    try:
        read = yaml_file.read(file.read(yaml_file.MAX_BYTES + 1))
        fleet = find_fleet(**which)
        outcome = fleet.apply(read.document, dry_run=dry_run, prune=prune)
    except yaml_file.Unreadable as error:
        raise click.ClickException(report.unreadable(name, error)) from None
    except Refused as refused:
        raise click.ClickException(report.errors(name, read, refused.found)) from None
    click.echo("\n".join(report.outcome(outcome, str(fleet), dry_run)))
