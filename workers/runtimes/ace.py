"""Runs an ACE engine, which reports its own status as lines of JSON."""

import os
from asyncio.subprocess import PIPE
from contextlib import suppress

import msgspec

from bus.presence import CPU, EngineStatus
from workers.process.children import python_module
from workers.process.context import RunContext, grace_seconds
from workers.process.watchdog import Watchdog


async def run_ace_engine(run: RunContext) -> int:
    environment = {**os.environ, **run.env, **run.worker.devices.environment([run.launch.device])}
    own_device = CPU if run.launch.device == CPU else "cuda:0"  # the only one that it sees
    launch = msgspec.structs.replace(run.launch, device=own_device)
    command = python_module("workers.engine", msgspec.json.encode(launch).decode())
    grace = grace_seconds(launch.placement)
    with run.log_tail.recording() as log:
        async with run.worker.children.run(
            command, grace_seconds=grace, stdout=PIPE, stderr=log, env=environment
        ) as engine:
            assert engine.stdout is not None
            with Watchdog(engine, run.launch.host, run.log_tail) as watchdog:
                async for line in engine.stdout:
                    with suppress(msgspec.DecodeError):  # a library's stray print
                        run.report(status := msgspec.json.decode(line, type=EngineStatus))
                        if status.state == "ready":
                            watchdog.watch(status.url)
                return await engine.wait()
