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
from bus.runtimes import MODEL_SOURCE, PARSER_NAME, RUNTIMES
from bus.topics import INDEX
from workers.machine.devices import visible_as
from workers.machine.ports import authority, bind_preferring, from_this_machine
from workers.process.children import describe_exit
from workers.process.context import CannotStart, Run
from workers.process.watchdog import Watchdog
from workers.runtimes import Command, Start, command_for

_POLL_SECONDS = 0.25
_HEALTH_TIMEOUT = aiohttp.ClientTimeout(total=10)  # SGLang's check generates a token
_FINISH_SECONDS = 30.0
_EXIT_SECONDS = 5.0
_FLEET_VARIABLES = ("ACE_", "REDIS_URL", "DATABASE_URL")
_PROGRESS_BAR = re.compile(r"\b(100|\d\d?)%(?: Completed )?\|")


async def run_program(run: Run) -> int:
    executable, start = _executable(run), _start(run)
    command = command_for(run.launch.placement.runtime, start)
    arguments = [str(executable), *command.arguments]
    run.logbook.note(shlex.join(arguments))
    with _private_folder(command.files) as folder, run.logbook.recording() as log:
        async with run.facilities.children.run(
            arguments,
            grace_seconds=_EXIT_SECONDS,
            stdout=log,
            stderr=log,
            cwd=folder,
            env=_environment(run, executable, command),
        ) as program:
            try:
                if await _await_health(run, program, start):
                    with Watchdog(program, start.host, run.logbook) as watchdog:
                        watchdog.watch(f"http://{authority(start.host, start.port)}")
                        return await program.wait()
            except asyncio.CancelledError:
                await _let_requests_finish(program.pid, start.port)
                raise
    ending = f"{executable.name} {describe_exit(await program.wait())} while starting"
    raise CannotStart(f"{ending}. Its log has more than this last line: {run.logbook.latest}")


def _executable(run: Run) -> Path:
    placement = run.launch.placement
    if executable := run.facilities.executables.get(placement.runtime):
        return executable
    known = RUNTIMES.get(placement.runtime)
    raise CannotStart(
        f"Worker {placement.worker} may not run {known.title if known else placement.runtime}. "
        f"Start it with --runtime {placement.runtime}=PATH."
    )


def _start(run: Run) -> Start:
    launch, placement = run.launch, run.launch.placement
    options = placement.program_options
    parsers = filter(None, (options.tool_parser, options.reasoning_parser))
    if not MODEL_SOURCE.fullmatch(placement.model) or not all(map(PARSER_NAME.fullmatch, parsers)):
        raise CannotStart("Its model or a parser is not a plain name. Edit the deployment.")
    if len(launch.device.split(",")) < (options.gpus or 1):
        raise CannotStart(
            f"It needs {options.gpus} GPUs, and worker {placement.worker} has only "
            f"{launch.device}. Lower `gpus`, or give it another worker."
        )
    model = str(Path(placement.model).expanduser())
    if model.startswith("/") and not Path(model).exists():
        raise CannotStart(f"Worker {placement.worker} has no {model}. Give a path on that worker.")
    return Start(
        model=model,
        options=options,
        host=launch.host,
        port=_free_port(launch.host, launch.port),
        on_cpu=launch.device == "cpu",
        threads=launch.threads,
        api_key=run.facilities.secret.program_key(placement.deployment),
    )


def _free_port(host: str, preferred: int) -> int:
    with bind_preferring(host, preferred) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def _private_folder(files: Mapping[str, str]) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="ace-") as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        yield folder


def _environment(run: Run, executable: Path, command: Command) -> dict[str, str]:
    """Another project's code has no use for the fleet's secret, Redis or database."""
    return {
        **command.defaults,
        **{
            name: text for name, text in os.environ.items() if not name.startswith(_FLEET_VARIABLES)
        },
        "PATH": os.pathsep.join([str(executable.parent), *os.get_exec_path()]),  # for its own tools
        "CUDA_VISIBLE_DEVICES": visible_as(run.launch.device.split(",")),
        "OMP_NUM_THREADS": str(run.launch.threads),
        **command.environment,
    }


async def _await_health(run: Run, program: Process, start: Start) -> bool:
    """False if it exits first."""
    url = f"http://{authority(run.launch.advertise or start.host, start.port)}"
    from_here = f"http://{authority(from_this_machine(start.host), start.port)}"
    async with aiohttp.ClientSession(timeout=_HEALTH_TIMEOUT) as session:
        while not await _is_healthy(session, from_here):
            if program.returncode is not None:
                return False
            line = run.logbook.latest
            progress = int(bar[1]) / 100 if (bar := _PROGRESS_BAR.search(line)) else None
            run.report(EngineStatus(state="loading", detail=line, progress=progress))
            await asyncio.sleep(_POLL_SECONDS)
    with suppress(BusError):  # gateways still credit this URL with what its last run held
        await run.facilities.link.publish(INDEX, [Restarted(endpoint=url, at=time.time())])
    run.report(EngineStatus(state="ready", url=url))
    return True


async def _is_healthy(session: aiohttp.ClientSession, url: str) -> bool:
    with suppress(aiohttp.ClientError, TimeoutError):
        async with session.get(f"{url}/health", allow_redirects=False) as reply:
            return reply.status == 200
    return False


async def _let_requests_finish(pid: int, port: int) -> None:
    """SIGTERM would cut them off. A gateway hangs up once it has nothing running there."""
    with suppress(TimeoutError, psutil.Error):
        async with asyncio.timeout(_FINISH_SECONDS):
            while await asyncio.to_thread(_has_callers, pid, port):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)


def _has_callers(pid: int, port: int) -> bool:
    program = psutil.Process(pid)
    return any(
        connection.status == psutil.CONN_ESTABLISHED and connection.laddr[1] == port
        for process in (program, *program.children(recursive=True))
        for connection in process.net_connections("tcp")
    )
