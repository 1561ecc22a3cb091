"""The control plane's Celery tasks, and when they run."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable

import msgspec
from celery import shared_task
from celery.signals import worker_shutting_down
from django.db import Error as DatabaseError
from django.db import connection

from bus.catalog import DevKey
from bus.link import BusError
from fleet.planner import runner
from fleet.playground import samples
from fleet.usage.end_users import hash_stored_names
from fleet.usage.retention import prune
from fleet.usage.store import store_waiting_usage
from fleet.webhooks.delivery import send_due_messages

# In seconds.
SCHEDULE = {
    "fleet.store_usage": 1.0,
    "fleet.run_plans": 1.0,
    "fleet.send_webhooks": 1.0,
    "fleet.hash_end_users": 5.0,
    "fleet.prune_usage": 60.0,
}

_storing = threading.Lock()
_sending = threading.Lock()
_hashing = threading.Lock()
_database_away = threading.Event()  # so that an outage is logged once, and not each second

log = logging.getLogger(__name__)


@shared_task(name="fleet.store_usage")
def store_usage() -> None:
    if not _storing.acquire(blocking=False):
        return  # a backlog is being stored, and more threads would only crowd out other writers
    try:
        store_waiting_usage()
        _database_away.clear()
    except BusError as error:
        log.debug("Usage waits for Redis: %s", error)
    except DatabaseError as error:
        connection.close()
        if not _database_away.is_set():
            log.warning("Usage waits in Redis until the database is back: %s", error)
        _database_away.set()
    finally:
        _storing.release()


@shared_task(name="fleet.prune_usage")
def prune_usage() -> None:
    try:
        prune(time.time())
    except DatabaseError as error:
        connection.close()
        log.warning("Old usage stays until the database is back: %s", error)


@shared_task(name="fleet.run_plans")
def run_plans() -> None:
    try:
        runner.run_waiting_plans()
    except DatabaseError as error:
        connection.close()
        log.debug("Plans wait for the database: %s", error)


@shared_task(name="fleet.send_webhooks")
def send_webhooks() -> None:
    _run_alone(_sending, lambda: send_due_messages(time.time()))


@shared_task(name="fleet.hash_end_users")
def hash_end_users() -> None:
    _run_alone(_hashing, hash_stored_names)


def _run_alone(running: threading.Lock, work: Callable[[], None]) -> None:
    """Does nothing while an earlier run is still at the work."""
    if not running.acquire(blocking=False):
        return
    try:
        work()
    except DatabaseError as error:
        connection.close()
        log.debug("A task waits for the database: %s", error)
    finally:
        running.release()


@worker_shutting_down.connect
def _requeue_plans(**details: object) -> None:
    """Celery waits for running tasks, and a plan may take minutes."""
    runner.stopping.set()


@shared_task(name=samples.TASK)
def send_samples(gateway_url: str, key: object, model: str) -> None:
    asyncio.run(samples.send(gateway_url, msgspec.convert(key, DevKey), model))
