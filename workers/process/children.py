"""Starts child processes that never outlive their parent."""

import asyncio
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

from workers.process.reaper import kill_group


def python_module(name: str, *arguments: str) -> list[str]:
    """The command that runs a module. With -P, a file in the current folder cannot shadow it."""
    return [sys.executable, "-P", "-m", name, *arguments]


def describe_exit(code: int) -> str:
    return f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"


def restart_delay(failures: int) -> float:
    """Exponential backoff: the seconds to wait after `failures` consecutive failures."""
    return min(0.25 * 2.0 ** min(failures, 8), 30.0)


class Children:
    """Each child leads a session of its own, so Ctrl-C reaches it only through its parent."""

    async def __aenter__(self) -> Self:
        self._reaper = await asyncio.create_subprocess_exec(
            *python_module("workers.process.reaper"),
            stdin=PIPE,
            stdout=DEVNULL,
            start_new_session=True,
        )
        assert self._reaper.stdin is not None
        self._pipe = self._reaper.stdin
        return self

    async def __aexit__(self, *error: object) -> None:
        self._pipe.close()
        await self._reaper.wait()

    @asynccontextmanager
    async def run(
        self, command: Sequence[str], *, grace_seconds: float, **options: Any
    ) -> AsyncIterator[Process]:
        """Leaving the block sends SIGTERM, and SIGKILL after the grace or a second cancellation."""
        child = await asyncio.create_subprocess_exec(
            *command, stdin=DEVNULL, start_new_session=True, **options
        )
        self._pipe.write(f"+{child.pid}\n".encode())
        try:
            yield child
        finally:
            try:
                with suppress(ProcessLookupError, TimeoutError):
                    child.send_signal(signal.SIGTERM)
                    await asyncio.wait_for(child.wait(), grace_seconds)
            finally:
                kill_group(child.pid)
                await child.wait()
                self._pipe.write(f"-{child.pid}\n".encode())
