"""The control plane's Celery app, and the process that runs its tasks and their schedule."""

import sys
import threading
import time
from contextlib import suppress

from celery import Celery
from celery.beat import Scheduler, Service

from ace_fleet.environment import require_redis_url, require_secret, start_django, start_logging
from bus.link import BusError
from bus.tasks import celery_settings, run_worker
from bus.topics import CONTROL_QUEUE, USAGE


def start_celery() -> Celery:
    """Makes the app that `fleet` sends its tasks through."""
    app = Celery("fleet")
    app.conf.update(celery_settings(require_redis_url(), require_secret()))
    app.set_default()
    return app


def main() -> int:
    start_logging()
    start_django()
    from fleet.tasks import SCHEDULE

    app = start_celery()
    app.conf.beat_schedule = SCHEDULE
    beat = Service(app, scheduler_cls=Scheduler)  # in memory: it writes no file
    threading.Thread(target=beat.start, name="beat", daemon=True).start()
    status = run_worker(app, CONTROL_QUEUE)
    with suppress(BusError):
        _store_last_usage()
    return status


def _store_last_usage() -> None:
    """`up` ends its private Redis next, with whatever still waits there."""
    from fleet.bus_access import on_bus
    from fleet.misses.verdicts import RECORD_WAITS_SECONDS
    from fleet.tasks import store_usage

    store_usage()
    if on_bus(lambda link: link.oldest(USAGE, 1)):
        time.sleep(RECORD_WAITS_SECONDS)  # the newest are held back for their miss reasons
        store_usage()


if __name__ == "__main__":
    sys.exit(main())
