"""Kombu's Redis transport, made fit for outages and strangers.

It reads REDIS_URL as the rest of the bus does: kombu's own reading of `rediss://` checks no
certificate. Its calls time out. And whatever else lies in a queue is dropped, where kombu would
end the worker over it.
"""

import base64
import logging
from queue import Empty
from typing import Any

from kombu.transport import redis
from redis.connection import Connection, parse_url

from bus.connection import timeouts
from bus.topics import COUNTS, TASKS_IGNORED

CONTENT_TYPE = "application/x-ace-signed"

log = logging.getLogger(__name__)


class Channel(redis.Channel):
    # It would keep each task in Redis until it starts, to run those of a dead worker an hour late.
    ack_emulation = False

    def __init__(self, connection: Any, **options: Any) -> None:
        url = connection.client.transport_options["redis_url"]
        self._address: dict[str, Any] = {"db": 0} | timeouts(url)
        self._address |= parse_url(url)  # type: ignore[no-untyped-call]
        self.connection_class = self._address.pop("connection_class", Connection)
        super().__init__(connection, **options)

    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        polled = super()._connparams(asynchronous)["connection_class"]  # type: ignore[misc]
        return self._address | {"connection_class": polled}

    def _brpop_read(self, **options: Any) -> Any:
        try:
            return super()._brpop_read(**options)  # type: ignore[misc]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            count = self.client.hincrby(COUNTS, TASKS_IGNORED)
            if count.bit_count() == 1:
                log.warning("Ignored a task (%d so far): %s", count, error)
            raise Empty from None


class Transport(redis.Transport):
    """Its options are `redis_url`, and `decode`, which raises ValueError for a forged body."""

    Channel = Channel
    client: Any

    def _deliver(self, message: Any, queue: str | None) -> None:
        # Celery would take a name in the headers over the one in the body, which alone is signed.
        if message["content-type"] != CONTENT_TYPE or "task" in message["headers"]:
            raise ValueError("it was not signed")
        self.client.transport_options["decode"](base64.b64decode(message["body"]))
        super()._deliver(message, queue)
