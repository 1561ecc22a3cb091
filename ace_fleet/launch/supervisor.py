"""Keeps a set of processes running until a signal, then ends them in order."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from subprocess import DEVNULL
from typing import Any

from click import ClickException, echo

from workers.process.children import Children, describe_exit, restart_delay

_STABLE_SECONDS = 30.0
_MAX_FAILURES = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Service:
    name: str
    command: Sequence[str]
    grace_seconds: float = 10.0
    pass_fds: Sequence[int] = ()
    default_environment: Mapping[str, str] = field(default_factory=dict)


@asynccontextmanager
async def supervised(children: Children, service: Service) -> AsyncIterator[None]:
    """Restarts the service when it dies. Nested blocks end innermost first."""
    async with asyncio.TaskGroup() as tasks:
        keeping = tasks.create_task(_keep_running(children, service))
        yield
        keeping.cancel()


async def _keep_running(children: Children, service: Service) -> None:
    failures = 0
    while True:
        began = time.monotonic()
        async with children.run(
            service.command,
            grace_seconds=service.grace_seconds,
            pass_fds=service.pass_fds,
            env={**service.default_environment, **os.environ},
            stdout=DEVNULL,  # banners only: what matters goes to stderr
        ) as child:
            ending = describe_exit(await child.wait())
        failures = failures + 1 if time.monotonic() - began < _STABLE_SECONDS else 1
        if failures > _MAX_FAILURES:
            raise ClickException(f"The {service.name} {ending}, {failures} times in a row.")
        log.warning("The %s %s. Starting it again.", service.name, ending)
        await asyncio.sleep(restart_delay(failures))


def run_until_signal(main: Coroutine[Any, Any, None]) -> None:
    """A signal cancels `main`. A ClickException from any of its tasks is raised on its own."""

    async def run() -> None:
        task = asyncio.ensure_future(main)
        stop = _Stop(task)
        signals = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
            signals.append(signal.SIGHUP)
        for number in signals:
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        with suppress(asyncio.CancelledError):
            await task

    try:
        asyncio.run(run())
    except ExceptionGroup as group:
        cause: Exception = group
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        if isinstance(cause, ClickException):
            raise cause from None
        raise


class _Stop:
    """The first signal stops gracefully. A later Ctrl-C exits at once, and children are killed."""

    def __init__(self, task: asyncio.Future[None]) -> None:
        self._task = task
        self._since: float | None = None

    def __call__(self, number: signal.Signals) -> None:
        if self._since is None:
            self._since = time.monotonic()
            self._task.cancel()
            with suppress(OSError):  # after a hang-up there is no terminal
                echo("Stopping once running requests finish. Ctrl-C again cuts them off.", err=True)
        elif number is signal.SIGINT and time.monotonic() - self._since > 0.5:
            # A second signal that comes sooner is the same key press, passed on by a wrapper.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
