"""Finds or installs a Redis server, and says how `up` runs its private one."""

import asyncio
import shutil
from pathlib import Path

import click
from platformdirs import user_cache_path

_NAMES = ("redis-server", "valkey-server")


def installed_redis_server() -> str | None:
    return next(filter(None, map(shutil.which, _NAMES)), None)


def find_redis_server() -> Path:
    """A Redis server on PATH, or else conda-forge's Valkey, installed into the user's cache."""
    if found := installed_redis_server():
        return Path(found)
    prefix = user_cache_path("ace-fleet") / "valkey"
    installed = prefix / "installed"
    if not installed.exists():
        click.echo(f"No Redis on PATH: installing Valkey from conda-forge into {prefix}")
        try:
            asyncio.run(_install_valkey(prefix))
        except Exception as error:  # rattler's errors share no base class
            raise click.ClickException(
                f"Could not install Valkey ({str(error).splitlines()[0]}). "
                "Put redis-server on PATH, or set REDIS_URL."
            ) from error
        installed.touch()
    return prefix / "bin" / "valkey-server"


def private_redis_command(socket: Path) -> list[str]:
    """The command for a Redis with no TCP port and no persistence. Control refills it from SQL."""
    return [
        str(find_redis_server()),
        *("--port", "0"),
        *("--unixsocket", str(socket)),
        *("--unixsocketperm", "600"),
        *("--dir", str(socket.parent)),
        *("--save", ""),
    ]


async def _install_valkey(prefix: Path) -> None:
    from rattler import VirtualPackage, install, solve

    records = await solve(
        ["conda-forge"], ["valkey-server"], virtual_packages=VirtualPackage.detect()
    )
    await install(records, target_prefix=prefix, show_progress=False)
