"""Serves `GET /metrics`, even while Redis or the database is down."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from django.db import Error as DatabaseError
from prometheus_client import Metric

from bus.link import BusError
from bus.metrics import REFUSED, Scrape, exposition, may_scrape
from bus.presence import WorkerHeartbeat
from bus.topics import CATALOG
from fleet.catalog.publish import token_digests
from fleet.clients.bus import open_link
from fleet.db.thread import SqlThread
from fleet.metrics import gauges
from fleet.metrics.calls import call_families

_TIMEOUT_SECONDS = 3  # for each of three reads, within the ten that Prometheus allows

OtherRoles = Callable[[list[WorkerHeartbeat]], Iterable[Metric]]


class Scraper:
    def __init__(self, other_roles: OtherRoles = lambda workers: ()) -> None:
        """`other_roles` gives the metrics of the roles that share control's port."""
        self._other_roles = other_roles
        self._sql = SqlThread("metrics")
        self._digests: tuple[str, ...] = ()  # as last read

    async def scrape(self, authorization: str) -> Scrape:
        database_up = False
        with suppress(DatabaseError, TimeoutError):
            self._digests = await _with_timeout(self._sql.call(token_digests))
            database_up = True
        if not database_up:
            self._digests = await _published_digests() or self._digests
        if not may_scrape(authorization, self._digests):
            return REFUSED
        bus = await _read_bus()
        families = [*call_families(), *gauges.of_process()]
        if bus:
            families += gauges.of_bus(bus)
        if bus and database_up:
            with suppress(DatabaseError, TimeoutError):
                families += await _with_timeout(self._sql.call(gauges.of_configuration, bus))
        families += [
            gauges.gauge("database_up", "1 while the database answers.", database_up),
            gauges.gauge("redis_up", "1 while Redis answers.", bus is not None),
            *self._other_roles(bus.presence.workers if bus else []),
        ]
        return exposition(families)


_with_timeout = partial(asyncio.wait_for, timeout=_TIMEOUT_SECONDS)


async def _read_bus() -> gauges.BusState | None:
    try:
        async with open_link() as link:
            return await _with_timeout(gauges.BusState.read(link))
    except (BusError, TimeoutError):
        return None


async def _published_digests() -> tuple[str, ...]:
    """The token digests in the published catalog, which gateways and workers also use."""
    with suppress(BusError, TimeoutError):
        async with open_link() as link:
            if catalog := await _with_timeout(link.latest(CATALOG)):
                return catalog.token_digests
    return ()
