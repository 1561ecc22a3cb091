"""Prepares the control plane's database, and runs its two processes."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import click

from ace_fleet.environment import setting, start_django
from ace_fleet.launch.listener import allowed_hosts, local_url
from ace_fleet.launch.supervisor import Service, run_until_signal, supervised
from workers.process.children import Children, python_module

# By default, glibc raises these limits to fit the largest buffer that was freed. It then keeps tens
# of megabytes after each save of the observer's memory, or each snapshot of a tree.
_RETURN_LARGE_BUFFERS = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(2 << 20),
}
_GRACE_SECONDS = 40.0  # the gateway gives its running requests 30


def prepare(host: str) -> dict[str, str]:
    """Migrates, and returns the credentials that it had to generate, by their labels."""
    os.environ["ACE_ALLOWED_HOSTS"] = setting("ACE_ALLOWED_HOSTS") or allowed_hosts(host)
    start_django()
    from fleet.maintenance import bootstrap

    try:
        # Taken out of the environment: no child process needs them.
        made = bootstrap.prepare(
            os.environ.pop("ACE_ADMIN_PASSWORD", None), os.environ.pop("ACE_ADMIN_TOKEN", None)
        )
    except bootstrap.BootstrapError as error:
        raise click.ClickException(str(error)) from None
    labelled = {"Admin password": made.admin_password, "Admin token": made.admin_token}
    return {label: value for label, value in labelled.items() if value}


def show_console(url: str, credentials: dict[str, str]) -> None:
    lines = {"Console": url, "Admin user": "admin", **credentials}
    click.echo()
    for label, value in lines.items():
        click.echo(f"  {label + ':':<16}{value}")
    if credentials:
        click.echo("\n  Save these: they are shown only once.")
    else:
        click.echo("\n  Make dev keys in the console. Lost the password? Set ACE_ADMIN_PASSWORD.")
    click.echo()


@asynccontextmanager
async def serving(
    children: Children, listener: socket.socket, *web_flags: str
) -> AsyncIterator[None]:
    """Runs the task worker and web server. The server stops first, so its usage is stored."""
    tasks = Service("task worker", python_module("ace_fleet.launch.task_worker"))
    web = Service(
        "web server",
        python_module("ace_fleet.asgi", f"--listener={listener.fileno()}", *web_flags),
        _GRACE_SECONDS,
        pass_fds=[listener.fileno()],
        default_environment=_RETURN_LARGE_BUFFERS,
    )
    async with supervised(children, tasks), supervised(children, web):
        try:
            yield
        finally:
            listener.close()  # or new callers would be accepted, and hang until the last child ends


def run_control(host: str, listener: socket.socket) -> None:
    async def run() -> None:
        async with Children() as children, serving(children, listener):
            await asyncio.Event().wait()

    show_console(local_url(listener), prepare(host))
    run_until_signal(run())
