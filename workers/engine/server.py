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
from workers.engine.reporting.cache_events import CacheReporter
from workers.engine.reporting.stats import engine_stats
from workers.engine.startup.status import StatusLine
from workers.engine.text.vocabulary import Vocabulary
from workers.machine.ports import authority, bind_preferring

# The worker's stop timeout covers the sum of these three.
DRAIN_SECONDS = 27  # requests that run longer get an error
HANDOVER_SECONDS = 10  # at most, while other engines take prefixes from this one
SAVE_SECONDS = 20  # at most, to write what is hot to the disk tier
STATS_SECONDS = 1
GRACE_SECONDS = 1  # a client that has stopped reading is cut off after this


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
    reporter = CacheReporter(engine, link, endpoint=url, boot_id=boot_id, deployment=deployment)

    # Should either task fail, the group ends the process, and the worker starts another.
    async with link, asyncio.TaskGroup() as group:
        stepping = group.create_task(engine.run())
        await service.warm_up()
        engine.scheduler.prompt_tokens = 0  # the warm-up must not count as a miss
        await reporter.catch_up()
        reporting = group.create_task(reporter.run())
        engine.gc.freeze_and_disable()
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
                figures=engine_stats(engine),
            )
            counting = group.create_task(_report_stats(engine, status))
            await stop.wait()
            counting.cancel()
            status.report("stopping")
            await service.drain(DRAIN_SECONDS)
            await engine.wait_until_drained()
            await reporter.hand_over_prefixes(HANDOVER_SECONDS)
        await engine.cache.close(SAVE_SECONDS)
        stepping.cancel()
        reporting.cancel()


def _stop_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def _report_stats(engine: Engine, status: StatusLine) -> None:
    last = None
    while True:
        await asyncio.sleep(STATS_SECONDS)
        figures = engine_stats(engine)
        if figures != last:
            status.report("ready", engine.runner.model.backend, figures=figures)
            last = figures


def _listen(host: str, port: int) -> socket.socket:
    try:
        return bind_preferring(host, port)
    except OSError as error:
        message = f"Cannot listen on {host} ({error.strerror}); give an address of this machine."
        raise StartupError(message) from error
