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
from workers.process.log_tail import Logbook
from workers.process.reaper import kill_group

CHECK_SECONDS = 2.0
MISSES_TO_KILL = 6  # counted, not timed, since the worker may have been frozen too
_IDLE_SHARE = 0.02  # of one core


class Watchdog:
    """An engine is frozen if it neither answers nor computes. One that is only busy is spared."""

    def __init__(self, engine: Process, host: str, logbook: Logbook) -> None:
        self._engine = engine
        self._host = from_this_machine(host)
        self._logbook = logbook
        self._task: asyncio.Task[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._task:
            self._task.cancel()

    def watch(self, url: str) -> None:
        """Call it once the engine is ready. Later calls change nothing."""
        if self._task is None and (port := urlsplit(url).port):
            self._task = asyncio.create_task(self._watch(f"http://{authority(self._host, port)}/"))

    async def _watch(self, url: str) -> None:
        with suppress(psutil.Error):  # it has ended by itself
            process, misses = psutil.Process(self._engine.pid), 0
            async with aiohttp.ClientSession() as session:
                while misses < MISSES_TO_KILL:
                    before = _cpu_seconds(process)
                    answered, _ = await asyncio.gather(
                        _answers(session, url), asyncio.sleep(CHECK_SECONDS)
                    )
                    computed = _cpu_seconds(process) - before > _IDLE_SHARE * CHECK_SECONDS
                    misses = 0 if answered or computed or _awaits_a_core(process) else misses + 1
            self._logbook.note(f"Frozen for {misses * CHECK_SECONDS:.0f} s, so it is killed.")
            kill_group(self._engine.pid)


async def _answers(session: aiohttp.ClientSession, url: str) -> bool:
    """Any status will do. The health page is no use here: some engines generate to answer it."""
    with suppress(aiohttp.ClientError, TimeoutError):
        async with asyncio.timeout(CHECK_SECONDS), session.get(url, allow_redirects=False):
            return True
    return False


def _awaits_a_core(process: psutil.Process) -> bool:
    """On an overloaded machine a sound engine may get no CPU, and a restart would only add load."""
    with suppress(OSError):  # a thread has ended meanwhile
        threads = Path(f"/proc/{process.pid}/task").glob("*/stat")  # only Linux tells
        return any(stat.read_text().rpartition(") ")[2].startswith("R") for stat in threads)
    return False


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
