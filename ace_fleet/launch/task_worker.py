"""The process that runs the control plane's tasks and their schedule."""

import logging
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from celery.beat import ScheduleEntry, Scheduler, SchedulingError, Service
from celery.signals import task_prerun

from ace_fleet.celery import start_celery
from ace_fleet.environment import start_django
from bus.link import BusError
from bus.logs import start_logging
from bus.tasks import run_worker
from bus.topics import CONTROL_QUEUE, USAGE

log = logging.getLogger(__name__)


class _Schedule(Scheduler):
    """A Celery beat scheduler that keeps its state in memory."""

    def apply_entry(self, entry: ScheduleEntry, producer: Any = None) -> None:
        """Logs a failed send quietly, since the next run does the work of a missed one."""
        try:
            self.apply_async(entry, producer=producer, advance=False)
        except SchedulingError as error:
            log.debug("%s", error)


def main() -> int:
    start_logging("tasks")
    start_django()
    from fleet.tasks import SCHEDULE

    _keep_connections()
    app = start_celery()
    app.conf.beat_schedule = SCHEDULE
    beat = Service(app, scheduler_cls=_Schedule)
    threading.Thread(target=beat.start, name="beat", daemon=True).start()
    status = run_worker(app, CONTROL_QUEUE)
    with suppress(BusError):
        _store_last_usage()
    return status


def _keep_connections() -> None:
    """Tasks run every second, so each thread keeps its connection for as long as that works."""
    from django.db import close_old_connections, connections

    connections.settings["default"].update(CONN_MAX_AGE=None, CONN_HEALTH_CHECKS=True)
    task_prerun.connect(close_old_connections)


def _store_last_usage() -> None:
    """Stores the remaining usage before `up` stops its private Redis."""
    from fleet.clients.bus import on_bus
    from fleet.misses.verdicts import RECORD_WAITS_SECONDS
    from fleet.tasks import store_usage

    store_usage()
    if on_bus(lambda link: link.oldest(USAGE, 1)):
        time.sleep(RECORD_WAITS_SECONDS)  # the newest are held back for their miss reasons
        store_usage()


if __name__ == "__main__":
    sys.exit(main())
