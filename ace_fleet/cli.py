"""The `ace-fleet` command: the table of its subcommands."""

import click

from ace_fleet.commands.bench import bench
from ace_fleet.commands.configuration import apply, export
from ace_fleet.commands.data import backup, reset_password, restore
from ace_fleet.commands.doctor import doctor
from ace_fleet.commands.roles import control, gateway, worker
from ace_fleet.commands.simulate import simulate
from ace_fleet.commands.up import up
from ace_fleet.installation import DISTRIBUTION
from bus.logs import LogSettingError, start_logging
from gateway.settings import SettingError, Settings


@click.group(
    commands=[
        *(up, control, gateway, worker),
        *(doctor, backup, restore, reset_password),
        *(export, apply, simulate, bench),
    ],
    context_settings={"show_default": True, "help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name=DISTRIBUTION)
@click.pass_context
def main(context: click.Context) -> None:
    """Prefix-aware routing and radix KV caching for self-hosted language models."""
    try:
        start_logging(context.invoked_subcommand or DISTRIBUTION)
        Settings.from_environment()
    except (LogSettingError, SettingError) as error:
        raise click.ClickException(str(error)) from None
