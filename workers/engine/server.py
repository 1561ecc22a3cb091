"""Serve a loaded engine until a signal says to stop."""

import asyncio
import secrets
import signal
import socket

import uvloop

from bus.engine import Launch
from bus.link import Link
from bus.secret import Secret
from workers.engine.api.grpc import serve_grpc
from workers.engine.api.http import serve_http
from workers.engine.api.service import Service
from workers.engine.engine import Engine
from workers.engine.errors import StartupError
from workers.engine.reporting.cache_events import Reporter
from workers.engine.reporting.stats import figures_of
from workers.engine.startup.status import StatusLine
from workers.engine.text.vocabulary import Vocabulary
from workers.machine.ports import authority, bind_preferring

# The worker allows for these three together, in workers/process/context.py.
DRAIN_SECONDS = 27  # then what still runs is told so
LEAVE_SECONDS = 10  # at most, while other engines take prefixes from this one
SAVE_SECONDS = 20  # at most, to write what is hot to the disk tier
FIGURES_SECONDS = 1
GRACE_SECONDS = 1  # then a reader that has stalled is cut off


def serve(
    engine: Engine,
    vocabulary: Vocabulary,
    launch: Launch,
    status: StatusLine,
    redis_url: str,
    secret: Secret,
) -> None:
    listener = _listen(launch.host, launch.port)
    service = Service(engine, vocabulary, launch.placement.model, secret.engine_token)
    try:
        link = Link(redis_url, secret)
    except ValueError as error:
        raise StartupError(f"REDIS_URL cannot be used: {error}.") from error
    uvloop.run(_serve(engine, service, listener, link, launch, status))


async def _serve(
    engine: Engine,
    service: Service,
    listener: socket.socket,
    link: Link,
    launch: Launch,
    status: StatusLine,
) -> None:
    host, (bound, port, *_) = launch.advertise or launch.host, listener.getsockname()
    url, boot_id = f"http://{authority(host, port)}", secrets.token_hex(8)
    deployment = launch.placement.deployment
    reporter = Reporter(engine, link, endpoint=url, boot_id=boot_id, deployment=deployment)

    # Should either task fail, the group ends the process, and the worker starts another.
    async with link, asyncio.TaskGroup() as group:
        stepping = group.create_task(engine.run())
        await service.warm_up()
        engine.scheduler.prompt_tokens = 0  # or the warm-up would count as a miss
        await reporter.catch_up()
        reporting = group.create_task(reporter.run())
        engine.garbage.take_over()
        async with (
            serve_grpc(service, authority(bound, 0), GRACE_SECONDS) as grpc_port,
            serve_http(service, listener, GRACE_SECONDS),
        ):
            stop = _stop_signal()
            status.report(
                "ready",
                engine.runner.model.backend,
                url=url,
                grpc_url=f"grpc://{authority(host, grpc_port)}",
                boot_id=boot_id,
                capacity_tokens=engine.cache.capacity,
                max_model_len=engine.max_model_len,
                figures=figures_of(engine),
            )
            counting = group.create_task(_report_figures(engine, status))
            await stop.wait()
            counting.cancel()
            status.report("stopping")
            await service.drain(DRAIN_SECONDS)
            await engine.settle()
            await reporter.leave(LEAVE_SECONDS)
        await engine.cache.close(SAVE_SECONDS)
        stepping.cancel()
        reporting.cancel()


def _stop_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def _report_figures(engine: Engine, status: StatusLine) -> None:
    last = None
    while True:
        await asyncio.sleep(FIGURES_SECONDS)
        if (figures := figures_of(engine)) != last:
            status.report("ready", engine.runner.model.backend, figures=(last := figures))


def _listen(host: str, port: int) -> socket.socket:
    try:
        return bind_preferring(host, port)
    except OSError as error:
        message = f"Cannot listen on {host} ({error.strerror}); give an address of this machine."
        raise StartupError(message) from error
