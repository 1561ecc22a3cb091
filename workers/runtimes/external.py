"""Runs vLLM, SGLang or llama.cpp as an engine, and works out its status from outside."""

import asyncio
import os
import re
import shlex
import tempfile
import time
from asyncio.subprocess import Process
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import psutil

from bus.cache import Restarted
from bus.link import BusError
from bus.presence import EngineStatus
from bus.topics import INDEX
from workers.kv_events.reporter import KVEventReporter
from workers.machine.ports import authority, from_this_machine
from workers.process.children import describe_exit
from workers.process.context import CannotStart, RunContext
from workers.process.watchdog import Watchdog
from workers.runtimes import llamacpp, sglang, vllm
from workers.runtimes.arguments import find_executable, server_args
from workers.runtimes.command import Command, ServerArgs

# One row for each external runtime of `bus.runtimes.RUNTIMES`.
COMMANDS = {"llamacpp": llamacpp.command, "sglang": sglang.command, "vllm": vllm.command}

_POLL_SECONDS = 0.25
_HEALTH_TIMEOUT = aiohttp.ClientTimeout(total=10)
_DRAIN_SECONDS = 30.0
_EXIT_SECONDS = 5.0
_FLEET_VARIABLES = ("ACE_", "REDIS_URL", "DATABASE_URL")
_PROGRESS_BAR = re.compile(r"\b(100|\d\d?)%(?: Completed )?\|")


async def run_external_engine(run: RunContext) -> int:
    executable, server = find_executable(run), await server_args(run)
    command = COMMANDS[run.launch.placement.runtime](server)
    arguments = [str(executable), *command.arguments, *server.options.extra_args]
    run.log_tail.note(shlex.join(arguments))
    with _working_directory(command.files) as folder, run.log_tail.recording() as log:
        async with run.worker.children.run(
            arguments,
            grace_seconds=_EXIT_SECONDS,
            stdout=log,
            stderr=log,
            cwd=folder,
            env=_environment(run, executable, command),
        ) as program:
            try:
                if await _await_health(run, program, server, command.ready_path):
                    with Watchdog(program, server.host, run.log_tail) as watchdog:
                        watchdog.watch(f"http://{authority(server.host, server.port)}")
                        return await _serve(run, program, server, Path(folder))
            except asyncio.CancelledError:
                await _drain(program.pid, server.port)
                raise
    ending = f"{executable.name} {describe_exit(await program.wait())} while starting"
    raise CannotStart(f"{ending}. {run.log_tail.explain_exit()}")


@contextmanager
def _working_directory(files: Mapping[str, str]) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="ace-") as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        yield folder


def _environment(run: RunContext, executable: Path, command: Command) -> dict[str, str]:
    """The server's environment, without the fleet's secret, Redis URL or database URL."""
    return {
        **command.defaults,
        **{
            name: text for name, text in os.environ.items() if not name.startswith(_FLEET_VARIABLES)
        },
        "PATH": os.pathsep.join([str(executable.parent), *os.get_exec_path()]),  # for its own tools
        "OMP_NUM_THREADS": str(run.launch.threads),
        **run.env,
        **run.worker.devices.environment(run.launch.device.split(",")),
        **command.environment,
    }


async def _await_health(run: RunContext, program: Process, server: ServerArgs, path: str) -> bool:
    """Reports progress until the server is healthy. Returns False if the process exits first."""
    from_here = f"http://{authority(from_this_machine(server.host), server.port)}"
    async with aiohttp.ClientSession(timeout=_HEALTH_TIMEOUT) as session:
        while not await _is_healthy(session, from_here, path):
            if program.returncode is not None:
                return False
            line = run.log_tail.latest
            bar = _PROGRESS_BAR.search(line)
            progress = int(bar[1]) / 100 if bar else None
            run.report(EngineStatus(state="loading", detail=line, progress=progress))
            await asyncio.sleep(_POLL_SECONDS)
    return True


async def _serve(run: RunContext, program: Process, server: ServerArgs, folder: Path) -> int:
    """Reports the server as ready, and its cache if it publishes KV events, until it exits."""
    url = f"http://{authority(run.launch.advertise or server.host, server.port)}"
    with suppress(BusError):  # tell gateways that the cache at this URL is now empty
        await run.worker.link.publish(INDEX, [Restarted(endpoint=url, at=time.time())])
    reporter = KVEventReporter(run.worker.link, folder, url, run.launch.placement.runtime)
    if not reporter.ranks:
        run.report(EngineStatus(state="ready", url=url))
        return await program.wait()

    async def report_cache() -> None:
        detail = f"Its tree is estimated until it restarts, because {await reporter.run()}."
        run.log_tail.note(detail)
        run.report(EngineStatus(state="ready", url=url, detail=detail))

    run.report(EngineStatus(state="ready", url=url, kv_events_id=reporter.id))
    async with asyncio.TaskGroup() as tasks:
        reporting = tasks.create_task(report_cache())
        code = await program.wait()
        reporting.cancel()
    return code


async def _is_healthy(session: aiohttp.ClientSession, url: str, path: str) -> bool:
    with suppress(aiohttp.ClientError, TimeoutError):
        async with session.get(url + path, allow_redirects=False) as reply:
            if reply.status == 404 and path != "/health":  # an older SGLang has no /ready
                return await _is_healthy(session, url, "/health")
            return reply.status == 200
    return False


async def _drain(pid: int, port: int) -> None:
    """Waits for running requests, which SIGTERM would abort. Gateways close idle connections."""
    with suppress(TimeoutError, psutil.Error):
        async with asyncio.timeout(_DRAIN_SECONDS):
            while await asyncio.to_thread(_has_open_connections, pid, port):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)


def _has_open_connections(pid: int, port: int) -> bool:
    program = psutil.Process(pid)
    return any(
        connection.status == psutil.CONN_ESTABLISHED and connection.laddr[1] == port
        for process in (program, *program.children(recursive=True))
        for connection in process.net_connections("tcp")
    )
