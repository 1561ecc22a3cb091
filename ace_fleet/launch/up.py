"""`ace-fleet up`: the whole fleet on one machine, behind one port."""

import asyncio
import json
import os
import shlex
import socket
import tempfile
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from pathlib import Path

import click

from ace_fleet.data_folder import DataFolder
from ace_fleet.environment import require_redis_url, require_secret, setting
from ace_fleet.launch import control
from ace_fleet.launch.listener import listen, local_url
from ace_fleet.launch.readiness import wait_for_engines, wait_for_redis, wait_until_ready
from ace_fleet.launch.redis_server import private_redis_command
from ace_fleet.launch.supervisor import Service, run_until_signal, supervised
from ace_fleet.launch.usage_reserve import usage_kept_in
from bus.catalog import EngineOptions
from bus.link import Link
from bus.topics import CATALOG, WORKERS
from workers.process.children import Children, python_module
from workers.process.context import LONGEST_GRACE_SECONDS

WORKER = "local"
_LOOPBACK = ("--host=127.0.0.1", "--advertise=127.0.0.1")
_DEV_KEY = "Dev key"
_MAX_SOCKET_FOLDER = 70  # a unix socket's whole path must fit in about 100 bytes


@dataclass(frozen=True, kw_only=True)
class UpConfig:
    host: str
    port: int
    data_dir: Path
    model: str | None  # None: no engine
    alias: str
    engines: int
    prefill_engines: int
    options: EngineOptions


class Up:
    """One run of `up`. The constructor makes every check, before any process starts."""

    def __init__(self, config: UpConfig, resources: ExitStack) -> None:
        self._config = config
        self._folder = DataFolder(config.data_dir)
        resources.enter_context(self._folder.locked())
        self._listener: socket.socket = resources.enter_context(listen(config.host, config.port))
        self._redis = None if setting("REDIS_URL") else _private_redis(resources)
        os.environ["ACE_DATA_DIR"] = str(self._folder.path)
        secret = setting("ACE_SECRET_KEY") or self._folder.secret() or self._folder.new_secret()
        os.environ["ACE_SECRET_KEY"] = secret
        self._link = Link(require_redis_url(), require_secret())
        try:
            generated = control.prepare(config.host)
        except click.ClickException:
            self._folder.discard_new_secret()
            raise
        self._folder.hold_credentials(generated)  # the database needs the secret even if this fails
        self._folder.note_running(local_url(self._listener), setting("REDIS_URL"))

        from fleet.maintenance import quick_start

        key = quick_start.first_dev_key()
        self._credentials = self._folder.hold_credentials({_DEV_KEY: key} if key else {})
        self._deployment = quick_start.deploy_local(
            model=config.model,
            alias=config.alias,
            replicas=config.engines,
            worker=WORKER,
            options=config.options,
            prefill_replicas=config.prefill_engines,
        )

    async def run(self) -> None:
        """Services end in the reverse of the order in which they start."""
        async with Children() as children, AsyncExitStack() as running:
            if self._redis:
                await running.enter_async_context(supervised(children, self._redis))
            link = await running.enter_async_context(self._link)
            await wait_for_redis(link, seconds=20 if self._redis else 3)
            if self._redis:
                await running.enter_async_context(usage_kept_in(self._folder.usage_reserve, link))
            # A Redis that outlived the last start still holds that start's engines.
            await link.redis.delete(CATALOG.key)
            await link.withdraw(WORKERS, WORKER)

            command = python_module(
                "ace_fleet", "worker", f"--name={WORKER}", "--port=0", *_LOOPBACK
            )
            worker = Service("worker", command, LONGEST_GRACE_SECONDS + 5)
            await running.enter_async_context(supervised(children, worker))
            flags = ["--gateway"]
            if self._deployment:
                flags.append(f"--deployment={self._deployment}")
            await running.enter_async_context(control.serving(children, self._listener, *flags))

            if self._deployment:
                await wait_for_engines(link, WORKER, self._deployment, self._config.engines)
            await wait_until_ready(local_url(self._listener))
            self._print_welcome()
            await asyncio.Event().wait()

    def _print_welcome(self) -> None:
        url = local_url(self._listener)
        click.secho("\nACE Fleet is ready.", bold=True)
        control.show_console(url, self._credentials)
        if not self._deployment:
            click.echo("Add your engine in the console, under Settings → Custom OSS Fleet, with")
            click.echo(f"the model alias `{self._config.alias}`. Then:\n")
        message = {"role": "user", "content": "Hello!"}
        body = json.dumps({"model": self._config.alias, "messages": [message]})
        key = self._credentials.get(_DEV_KEY, "$ACE_KEY")
        click.echo(
            f'curl {url}/v1/chat/completions -H "Authorization: Bearer {key}" '
            f'-H "Content-Type: application/json" -d {shlex.quote(body)}\n'
        )
        self._folder.forget_credentials()


def _private_redis(resources: ExitStack) -> Service:
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < _MAX_SOCKET_FOLDER else "/tmp"
    folder = resources.enter_context(tempfile.TemporaryDirectory(prefix="ace-", dir=parent))
    path = Path(folder, "redis.sock")
    os.environ["REDIS_URL"] = f"unix://{path}"
    return Service("private Redis", private_redis_command(path))


def run_up(config: UpConfig) -> None:
    with ExitStack() as resources:
        run_until_signal(Up(config, resources).run())
