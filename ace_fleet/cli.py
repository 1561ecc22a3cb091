"""The `ace-fleet` command. Each subcommand imports only what its role needs."""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar, get_args

import click
from platformdirs import user_data_path

from ace_fleet.configuration.commands import apply, export
from ace_fleet.environment import require_redis_url, require_secret, start_logging
from ace_fleet.listener import listen
from ace_fleet.simulate import simulate
from bus.catalog import DType, EngineOptions, Quantization
from workers.executables import allowed_executables

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Command = TypeVar("Command", bound=Callable[..., Any])


def _text(context: click.Context, option: click.Parameter, value: str) -> str:
    if not 0 < len(value.strip()) <= 1024:
        raise click.BadParameter("give 1 to 1,024 characters")
    return value.strip()


def _tier_off(context: click.Context, option: click.Parameter, value: int) -> None:
    if value:
        raise click.BadParameter("engines keep KV on their device only, so this must be 0")


def _address(command: Command) -> Command:
    host = click.option("--host", default="127.0.0.1", callback=_text, help="Where to listen.")
    port = click.option("--port", default=8000, type=click.IntRange(0, 65535), help="0: any.")
    return host(port(command))


def _runtimes(command: Command) -> Command:
    def find(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> object:
        try:
            return allowed_executables(given or os.environ.get("ACE_RUNTIMES", "").split(","))
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--runtime or ACE_RUNTIMES") from None

    return click.option(
        "--runtime",
        "runtimes",
        multiple=True,
        callback=find,
        metavar="NAME[=PATH]",
        help="Let deployments run vllm, sglang or llamacpp, from this executable. Repeatable.",
    )(command)


@click.group(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ace-fleet")
def main() -> None:
    """Prefix-aware routing and radix KV caching for self-hosted language models."""
    start_logging()


@main.command()
@_address
@click.option(
    "--data-dir",
    type=click.Path(path_type=Path),
    default=user_data_path("ace-fleet"),
    envvar="ACE_DATA_DIR",
    help="Holds the database and the secret.",
)
@click.option(
    "--model",
    default=DEFAULT_MODEL,
    callback=_text,
    metavar="ID_OR_FOLDER",
    help="A Hugging Face model, or a folder of safetensors.",
)
@click.option("--alias", default="default", callback=_text, help="The name that clients ask for.")
@click.option("--no-engine", is_flag=True, help="Host no model: route to engines of your own.")
@click.option("--engines", default=1, type=click.IntRange(1, 64), help="How many to host.")
@click.option(
    "--kv-tokens",
    type=click.IntRange(min=64),
    show_default="from free memory",
    help="Each engine's KV cache.",
)
@click.option("--host-kv-tokens", default=0, callback=_tier_off, expose_value=False, help="Only 0.")
@click.option("--disk-kv-tokens", default=0, callback=_tier_off, expose_value=False, help="Only 0.")
@click.option("--dtype", default="auto", type=click.Choice(get_args(DType)))
@click.option("--quantization", default="none", type=click.Choice(get_args(Quantization)))
@_runtimes
def up(
    host: str,
    port: int,
    data_dir: Path,
    model: str,
    alias: str,
    no_engine: bool,
    engines: int,
    runtimes: dict[str, Path],
    **options: Any,
) -> None:
    """Run the whole fleet on this machine."""
    from ace_fleet.up import Plan, run_up

    if not no_engine and find_spec("torch") is None:
        raise click.ClickException(
            "Hosting a model needs the `engine` extra: run `pip install '.[engine]'` in the "
            "checkout, or pass --no-engine to route to engines of your own."
        )
    with suppress(OSError, RuntimeError):  # then it is a hub id, or the engine says what is wrong
        model = str(Path(model).expanduser().resolve(strict=True))
    os.environ["ACE_RUNTIMES"] = ",".join(f"{name}={path}" for name, path in runtimes.items())
    run_up(
        Plan(
            host=host,
            port=port,
            data_dir=data_dir,
            model=None if no_engine else model,
            alias=alias,
            engines=engines,
            options=EngineOptions(**options),
        )
    )


@main.command()
@_address
def control(host: str, port: int) -> None:
    """Run the console, the REST API and their tasks."""
    from ace_fleet.control import run_control

    require_redis_url()
    require_secret()
    with listen(host, port) as listener:
        run_control(host, listener)


@main.command()
@_address
@click.option("--processes", default=1, type=click.IntRange(1, 256), help="Sharing the one port.")
def gateway(host: str, port: int, processes: int) -> None:
    """Run a gateway: /v1 only. Start as many as you need."""
    from gateway.server import serve

    require_redis_url()
    require_secret()
    listen(host, port).close()
    serve(host, port, processes)


@main.command()
@click.option("--name", default=socket.gethostname, callback=_text, show_default="the host's")
@click.option(
    "--host", default="127.0.0.1", callback=_text, help="The address that gateways reach it at."
)
@_runtimes
def worker(name: str, host: str, runtimes: dict[str, Path]) -> None:
    """Run a Celery worker that hosts the engines placed on it."""
    from workers.app import serve

    redis_url, secret = require_redis_url(), require_secret()
    listen(host, 0).close()
    sys.exit(serve(name, host, runtimes, redis_url, secret))


main.add_command(simulate)
main.add_command(export)
main.add_command(apply)
