"""The process that runs the control plane's tasks and their schedule."""

import logging
import sys
import threading
import time
from contextlib import suppress

from celery import Celery
from celery.signals import task_prerun

from ace_fleet.celery import start_celery
from ace_fleet.environment import start_django
from bus.link import BusError
from bus.logs import start_logging
from bus.tasks import run_worker
from bus.topics import CONTROL_QUEUE, USAGE

log = logging.getLogger(__name__)


def _send_every(app: Celery, task: str, seconds: float, stopped: threading.Event) -> None:
    """Celery's own scheduler goes by the wall clock, and sends nothing after that is set back."""
    while not stopped.wait(seconds):
        try:
            # Any run does all the work that waits, so runs that pile up in an outage are dropped.
            app.send_task(task, queue=CONTROL_QUEUE, expires=max(10, seconds))
        except Exception as error:  # the next run does the work of a missed one
            log.debug("%s was not sent: %s", task, error)


def main() -> int:
    start_logging("tasks")
    start_django()
    from fleet.tasks import SCHEDULE

    _keep_connections()
    app = start_celery()
    stopped = threading.Event()
    for task, seconds in SCHEDULE.items():
        threading.Thread(
            target=_send_every, args=(app, task, seconds, stopped), daemon=True
        ).start()
    status = run_worker(app, CONTROL_QUEUE)
    stopped.set()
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
