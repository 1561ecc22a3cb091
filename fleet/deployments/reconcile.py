"""Keeps the catalog in Redis equal to the database, and replicas placed on live workers."""

import asyncio
import logging

from django.db import Error as DatabaseError

from bus.link import BusError, Link
from bus.presence import WorkerHeartbeat
from bus.topics import CATALOG, WORKERS
from fleet.catalog.publish import config_transaction, publish
from fleet.db.thread import SqlThread
from fleet.deployments.placement import AbsenceTimer, misplaced, place
from fleet.endpoints.drains import delete_stale_drains, stale_drains
from fleet.models import Installation

_PERIOD_SECONDS = 0.5

log = logging.getLogger(__name__)


async def reconcile_forever(link: Link) -> None:
    loop = asyncio.get_running_loop()
    sql_thread = SqlThread("reconcile")
    failing, absences = False, AbsenceTimer()
    try:
        while True:
            try:
                catalog = await link.latest(CATALOG)
                live = await link.present(WORKERS)
                needed = {each.worker for each in catalog.placements} if catalog else set()
                # If no worker is present, Redis may be at fault. Moving replicas then would put
                # them all on the first worker to return.
                absent = needed - {worker.name for worker in live} if live else set()
                lost = absences.lost(absent, loop.time())
                version = catalog.version if catalog else None
                await sql_thread.call(_reconcile, version, live, lost)
                failing = False
            except (BusError, DatabaseError) as error:
                if not failing:
                    log.warning("Cannot check the published catalog; retrying: %s", error)
                failing, absences = True, AbsenceTimer()
            await asyncio.sleep(_PERIOD_SECONDS)
    finally:
        sql_thread.close()


def _reconcile(published_version: str | None, live: list[WorkerHeartbeat], lost: set[str]) -> None:
    if misplaced(live, lost) or stale_drains(live):
        with config_transaction():
            place(live, lost)
            delete_stale_drains(live)
    if Installation.objects.exclude(catalog_version=published_version or "").exists():
        publish()
