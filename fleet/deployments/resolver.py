"""Has workers read each deployment's model, and stores what follows from it."""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import msgspec
from django.db import Error as DatabaseError

from bus.catalog import ProgramOptions
from bus.link import BusError, Link
from bus.model_facts import ModelQuery, ModelReport
from bus.presence import WorkerHeartbeat
from bus.topics import MODEL_QUERIES, MODEL_REPORTS, WORKERS
from fleet.catalog.publish import config_transaction
from fleet.clients.bus import on_bus
from fleet.db.thread import SqlThread
from fleet.deployments.check import Check, candidates, check, workers_without_model
from fleet.deployments.placement import place
from fleet.models import Deployment

ANSWER_SECONDS = 20.0

_HUB_READERS = 3  # any worker can read the hub, but one may lack the network or a token
_POLL_SECONDS = 0.1
_PERIOD_SECONDS = 0.5
_RETRY_SECONDS = 60.0


def check_now(deployment: Deployment) -> Check:
    """Blocks while workers read the model. Raises BusError."""
    live = on_bus(lambda link: link.present(WORKERS))
    reports = on_bus(lambda link: ask_workers(link, deployment, live), ANSWER_SECONDS + 3)
    return check(deployment, live, reports)


async def ask_workers(
    link: Link, deployment: Deployment, live: Sequence[WorkerHeartbeat]
) -> dict[str, ModelReport]:
    """By worker. Every worker is asked about a path, since only some may have it."""
    names = [each.name for each in candidates(deployment, live)]
    names = names if deployment.is_on_disk else names[:_HUB_READERS]
    options = msgspec.convert(deployment.given_options, ProgramOptions)
    query = msgspec.structs.replace(
        ModelQuery.of(deployment.model, options, deployment.encrypted_env),
        id=secrets.token_hex(8),
        workers=tuple(names),
    )
    reports: dict[str, ModelReport] = {}

    def is_answered() -> bool:
        is_read = any(report.facts for report in reports.values())
        return len(reports) == len(names) or (is_read and not deployment.is_on_disk)

    with suppress(TimeoutError):
        async with asyncio.timeout(ANSWER_SECONDS):
            await link.publish(MODEL_QUERIES, [query])
            while not is_answered():
                await asyncio.sleep(_POLL_SECONDS)
                for name in set(names) - reports.keys():
                    if report := await link.get_value(MODEL_REPORTS, query.report_name(name)):
                        reports[name] = report
    return reports


class Resolver:
    """A deployment that fits is left alone until it is edited, so its choices never flap.

    One that does not fit is tried again each minute, and as soon as the workers change.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._sql = SqlThread("resolve")
        self._running: set[str] = set()
        self._tried: dict[str, tuple[float, object]] = {}  # by `_attempt`: when, on which workers

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    with suppress(BusError, DatabaseError):  # the reconciler reports an outage
                        await self._start_due(tasks)
                    await asyncio.sleep(_PERIOD_SECONDS)
        finally:
            self._sql.close()

    async def _start_due(self, tasks: asyncio.TaskGroup) -> None:
        waiting = {_attempt(each): each for each in await self._sql.call(_unresolved)}
        live = await self._link.present(WORKERS) if waiting else []
        fleet = {(each.name, each.runtimes, each.allows_extra_args, each.devices) for each in live}
        now = asyncio.get_running_loop().time()
        self._tried = {
            attempt: (at, workers)
            for attempt, (at, workers) in self._tried.items()
            if attempt in waiting and (waiting[attempt].resolved or attempt in self._running)
            if workers == fleet and now < at + _RETRY_SECONDS
        }
        for attempt in waiting.keys() - self._tried.keys() - self._running:
            if candidates(waiting[attempt], live):
                self._tried[attempt] = (now, fleet)
                self._running.add(attempt)
                tasks.create_task(self._resolve(waiting[attempt], live))

    async def _resolve(self, deployment: Deployment, live: list[WorkerHeartbeat]) -> None:
        try:
            with suppress(BusError, DatabaseError):
                reports = await ask_workers(self._link, deployment, live)
                resolved = asdict(check(deployment, live, reports)) | {
                    "settings": deployment.settings_digest,
                    "workers_without_model": workers_without_model(deployment, reports),
                }
                await self._sql.call(_store, deployment, resolved, live)
        finally:
            self._running.discard(_attempt(deployment))


def _attempt(deployment: Deployment) -> str:
    return f"{deployment.uid}:{deployment.settings_digest}"


def _unresolved() -> list[Deployment]:
    running = Deployment.objects.filter(replicas__gt=0)
    return [each for each in running if not each.is_resolved]


def _store(read: Deployment, resolved: dict[str, Any], live: list[WorkerHeartbeat]) -> None:
    if resolved == read.resolved:
        return
    with config_transaction():
        deployment = Deployment.objects.filter(pk=read.pk).first()
        if deployment:
            deployment.resolved = resolved  # `save` drops it if the deployment was edited meanwhile
            deployment.save()
            place(live)
