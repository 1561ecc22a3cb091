"""Runs an ACE engine, which reports its own status as lines of JSON."""

from asyncio.subprocess import PIPE
from contextlib import suppress

import msgspec

from bus.presence import EngineStatus
from workers.process.children import python_module
from workers.process.context import RunContext, grace_seconds
from workers.process.watchdog import Watchdog


async def run_ace_engine(run: RunContext) -> int:
    command = python_module("workers.engine", msgspec.json.encode(run.launch).decode())
    with run.log_tail.recording() as log:
        async with run.worker.children.run(
            command, grace_seconds=grace_seconds(run.launch.placement), stdout=PIPE, stderr=log
        ) as engine:
            assert engine.stdout is not None
            with Watchdog(engine, run.launch.host, run.log_tail) as watchdog:
                async for line in engine.stdout:
                    with suppress(msgspec.DecodeError):  # a library's stray print
                        run.report(status := msgspec.json.decode(line, type=EngineStatus))
                        if status.state == "ready":
                            watchdog.watch(status.url)
                return await engine.wait()
