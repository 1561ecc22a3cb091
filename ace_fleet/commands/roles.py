"""`control`, `gateway` and `worker`: the parts of `up`, each for a machine of its own."""

import ipaddress
import re
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import click

from ace_fleet.commands import options
from ace_fleet.environment import require_redis_url, require_secret
from ace_fleet.launch.listener import listen
from workers.machine.devices import DeviceChoice
from workers.machine.ports import LOOPBACK_NAMES, default_host, from_the_fleet

WORKER_PORT = 9840

_HOST_NAME = re.compile(r"[a-z0-9_]([a-z0-9_.-]{0,251}[a-z0-9])?")


@click.command()
@options.address
def control(host: str, port: int) -> None:
    """Run the console, the REST API and their tasks."""
    from ace_fleet.launch.control import run_control

    require_redis_url()
    require_secret()
    with listen(host, port) as listener:
        run_control(host, listener)


@click.command()
@options.address
@click.option("--processes", default=1, type=options.Count(1, 256), help="Sharing the one port.")
def gateway(host: str, port: int, processes: int) -> None:
    """Run a gateway: /v1 only. Start as many as you need."""
    from gateway.server import serve

    require_redis_url()
    require_secret()
    listen(host, port).close()
    serve(host, port, processes)


def _reachable(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    name = (value or "").strip().strip("[]").lower()
    if not name:
        return None
    with suppress(ValueError):
        if ipaddress.ip_address(name).is_unspecified:
            raise click.BadParameter(f"nobody can call {name}; pass that as --host instead")
        return name
    if not _HOST_NAME.fullmatch(name):
        raise click.BadParameter("give a host name or an IP address, with no scheme or port")
    return name


@click.command()
@click.option(
    "--name",
    callback=options.text,
    show_default="the host's, numbered if this machine has several",
    help="Unique in the fleet.",
)
@click.option(
    "--host",
    callback=options.text,
    show_default="its private address toward Redis, else 127.0.0.1; with --advertise, all",
    help="Where it and its engines listen.",
)
@click.option(
    "--advertise",
    envvar="ACE_ADVERTISE",
    callback=_reachable,
    show_default="--host; for 0.0.0.0, the address that leads to Redis",
    help="The name or address at which gateways reach this machine.",
)
@click.option(
    "--port",
    type=options.PORT,
    show_default=f"{WORKER_PORT}, or any if that is taken",
    help="For /healthz, /readyz and /metrics.",
)
@options.data_dir("Holds the engines' disk tiers.")
@options.device
@options.runtimes
def worker(
    name: str | None,
    host: str | None,
    advertise: str | None,
    port: int | None,
    data_dir: Path,
    device: DeviceChoice,
    runtimes: dict[str, Path],
    allow_extra_args: bool,
) -> None:
    """Run a Celery worker that hosts the engines placed on it."""
    from workers.app import serve
    from workers.machine.unique_name import NameTaken, claimed_name
    from workers.settings import WorkerSettings

    redis_url, secret = require_redis_url(), require_secret()
    host = host or default_host(redis_url, advertise)
    with ExitStack() as held:
        try:
            name = held.enter_context(claimed_name(name, redis_url, secret))
        except NameTaken as error:
            raise click.ClickException(str(error)) from None
        listener = listen(host, WORKER_PORT if port is None else port, or_any=port is None)
        settings = WorkerSettings(
            name=name,
            data_dir=data_dir,
            host=host,
            advertise=advertise or from_the_fleet(host, redis_url),
            port=held.enter_context(listener).getsockname()[1],
            device=device,
            executables=runtimes,
            allow_extra_args=allow_extra_args,
        )
        _print_address(name, settings.advertise, settings.port)
        sys.exit(serve(settings, listener, redis_url, secret))


def _print_address(name: str, address: str, port: int) -> None:
    click.echo(f"Worker {name} gives gateways the address {address}; /metrics is on port {port}.")
    if address in LOOPBACK_NAMES:
        click.echo("Only this machine reaches that. For others, pass --host or --advertise.")
