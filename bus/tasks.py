"""What both Celery apps share: Redis as the broker, and signed messages only."""

import logging
import time
import warnings
from typing import Any

from celery import Celery
from celery.exceptions import SecurityWarning
from celery.worker import consumer
from celery.worker.state import maybe_shutdown
from kombu import Connection
from kombu.serialization import register

from bus.broker import CONTENT_TYPE, broker_settings
from bus.codec import Codec
from bus.secret import Secret

_SERIALIZER = "ace-signed"
_TOPIC = "tasks"
_RETRY_SECONDS = 1

log = logging.getLogger(__name__)


class Consumer(consumer.Consumer):
    def ensure_connected(self, conn: Connection) -> Connection:
        """Retries each second. Celery's backoff grows to 30 s, which would delay usage records."""
        conn.ensure_connection(
            callback=maybe_shutdown, interval_start=_RETRY_SECONDS, interval_step=0
        )
        return conn

    def on_connection_error_after_connected(self, exc: Exception) -> None:
        """Logs one line, and pauses: Redis may accept connections but refuse commands."""
        log.warning("Tasks wait for Redis: %s", exc)
        super().on_connection_error_after_connected(exc)
        time.sleep(_RETRY_SECONDS)


def celery_settings(redis_url: str, secret: Secret) -> dict[str, Any]:
    """Registers the signing serializer, and returns the settings that make Celery demand it."""
    codec = Codec(secret)

    def encode(body: object) -> Any:
        return codec.encode(_TOPIC, body)

    def decode(raw: Any) -> Any:
        body = codec.decode(_TOPIC, bytes(raw), Any)
        if body is None:
            raise ValueError("it was not signed with this ACE_SECRET_KEY")
        return body

    register(_SERIALIZER, encode, decode, content_type=CONTENT_TYPE, content_encoding="binary")
    return {
        **broker_settings(redis_url, decode),
        "broker_connection_retry_on_startup": True,
        "broker_connection_max_retries": None,
        "broker_channel_error_retry": True,  # a Redis that refuses writes must not end a worker
        "task_serializer": _SERIALIZER,
        "accept_content": [_SERIALIZER],
        # Protocol 1 keeps the task's name in the body, where the signature covers it.
        "task_protocol": 1,
        "task_ignore_result": True,
        "worker_cancel_long_running_tasks_on_connection_loss": True,  # Celery 6's default
        "worker_consumer": "bus.tasks:Consumer",
        "worker_enable_remote_control": False,
        "worker_hijack_root_logger": False,
        "worker_redirect_stdouts": False,
        "worker_pool": "threads",
        "worker_prefetch_multiplier": 64,  # the thread pool stalls on a small one
    }


def run_worker(app: Celery, queue: str) -> int:
    """Takes tasks from one queue until SIGINT or SIGTERM, and returns the exit status."""
    warnings.simplefilter("ignore", SecurityWarning)  # about root and pickle; we accept no pickle
    # The consumer reconnects by itself, so its traceback at each outage is noise.
    logging.getLogger("celery.worker.consumer").setLevel(logging.ERROR)
    worker = app.Worker(
        queues=[queue],
        concurrency=4,
        loglevel="WARNING",
        quiet=True,
        without_gossip=True,
        without_heartbeat=True,
        without_mingle=True,
    )
    worker.start()
    return worker.exitcode or 0
