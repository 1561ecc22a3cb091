"""Kills an engine that has frozen, so that it is started again like one that crashed."""

import asyncio
from asyncio.subprocess import Process
from contextlib import suppress
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import aiohttp
import psutil

from workers.machine.ports import authority, from_this_machine
from workers.process.log_tail import LogTail
from workers.process.reaper import kill_group

CHECK_SECONDS = 2.0
FAILURE_THRESHOLD = 6  # failed checks, not seconds: the worker may have been frozen too
_IDLE_SHARE = 0.02  # a process that uses less of one core than this is idle


class Watchdog:
    """An engine is frozen if it neither answers nor computes. One that is only busy is spared."""

    def __init__(self, engine: Process, host: str, log_tail: LogTail) -> None:
        self._engine = engine
        self._host = from_this_machine(host)
        self._log_tail = log_tail
        self._task: asyncio.Task[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._task:
            self._task.cancel()

    def watch(self, url: str) -> None:
        """Starts the checks, once the engine is ready. Later calls do nothing."""
        if self._task is None and (port := urlsplit(url).port):
            self._task = asyncio.create_task(self._watch(f"http://{authority(self._host, port)}/"))

    async def _watch(self, url: str) -> None:
        with suppress(psutil.Error):  # the process has exited
            process, failures = psutil.Process(self._engine.pid), 0
            async with aiohttp.ClientSession() as session:
                while failures < FAILURE_THRESHOLD:
                    before = _cpu_seconds(process)
                    answered, _ = await asyncio.gather(
                        _answers(session, url), asyncio.sleep(CHECK_SECONDS)
                    )
                    computed = _cpu_seconds(process) - before > _IDLE_SHARE * CHECK_SECONDS
                    failures = 0 if answered or computed or _is_runnable(process) else failures + 1
            self._log_tail.note(f"Frozen for {failures * CHECK_SECONDS:.0f} s, so it is killed.")
            kill_group(self._engine.pid)


async def _answers(session: aiohttp.ClientSession, url: str) -> bool:
    """Whether any HTTP reply comes. /health is avoided: some engines generate a token for it."""
    with suppress(aiohttp.ClientError, TimeoutError):
        async with asyncio.timeout(CHECK_SECONDS), session.get(url, allow_redirects=False):
            return True
    return False


def _is_runnable(process: psutil.Process) -> bool:
    """Whether a thread waits for a core. On an overloaded machine a healthy engine may get none."""
    with suppress(OSError):  # a thread has ended meanwhile
        threads = Path(f"/proc/{process.pid}/task").glob("*/stat")  # Linux only
        return any(stat.read_text().rpartition(") ")[2].startswith("R") for stat in threads)
    return False


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
