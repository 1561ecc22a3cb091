"""Flags, and kinds of value, that several commands take."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from ace_fleet.data_folder import default_data_dir
from fleet.numbers import NumberError, parse_float, parse_int
from workers.machine.devices import DeviceChoice, Devices, NoGpu
from workers.machine.executables import allowed_executables

Command = TypeVar("Command", bound=Callable[..., Any])

PORT = click.IntRange(0, 65535)


class Count(click.IntRange):
    """A whole number as people write it: 500000, 500,000, 500k or 0.5M."""

    name = "n"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(_number(parse_int, value), param, ctx)


class Fraction(click.FloatRange):
    """A number that may have a fraction, as people write it: 0.5 or 0,5."""

    name = "x"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(_number(parse_float, value), param, ctx)


def _number(parse: Callable[[str], float], value: Any) -> Any:
    try:
        return parse(value) if isinstance(value, str) else value
    except NumberError as error:
        raise click.BadParameter(str(error)) from None


def text(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    if value is not None and not 0 < len(value.strip()) <= 1024:
        raise click.BadParameter("give 1 to 1,024 characters")
    return value and value.strip()


def address(command: Command) -> Command:
    host = click.option("--host", default="127.0.0.1", callback=text, help="Where to listen.")
    port = click.option("--port", default=8000, type=PORT, help="0: any.")
    return host(port(command))


def data_dir(help: str) -> Callable[[Command], Command]:
    def resolve(context: click.Context, option: click.Parameter, path: Path) -> Path:
        return Path(os.path.expanduser(path)).resolve()  # noqa: PTH111 - it never raises

    return click.option(
        "--data-dir",
        type=click.Path(path_type=Path),
        default=default_data_dir,
        show_default="ACE_DATA_DIR, or ace-fleet in the user's data folder",
        callback=resolve,
        help=help,
    )


def device(command: Command) -> Command:
    def check(context: click.Context, option: click.Parameter, choice: DeviceChoice) -> str:
        try:
            problem = Devices(choice).problem
        except NoGpu as error:
            raise click.ClickException(str(error)) from None
        if problem and context.info_name == "worker":  # `up` starts one, which says it
            click.echo(f"{problem} Until then, engines run on the CPU.", err=True)
        return choice

    return click.option(
        "--device",
        default="auto",
        envvar="ACE_DEVICE",
        type=click.Choice(get_args(DeviceChoice), case_sensitive=False),
        callback=check,
        help="Where engines run. auto: on the NVIDIA GPUs, if there are any.",
    )(command)


def runtimes(command: Command) -> Command:
    def find(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> object:
        try:
            return allowed_executables(given or os.environ.get("ACE_RUNTIMES", "").split(","))
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--runtime or ACE_RUNTIMES") from None

    command = click.option(
        "--allow-extra-args",
        is_flag=True,
        envvar="ACE_ALLOW_EXTRA_ARGS",
        help="Let deployments give `extra_args` and `env`. An admin can then run any code here.",
    )(command)
    return click.option(
        "--runtime",
        "runtimes",
        multiple=True,
        callback=find,
        metavar="NAME[@BUILD][=PATH]",
        help="Let deployments run vllm, sglang or llamacpp, from this executable. Repeatable.",
    )(command)
