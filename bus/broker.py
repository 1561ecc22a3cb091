"""Celery's broker: kombu's Redis transport, set up from REDIS_URL.

The two subclasses drop and count any queue entry that is not a signed task. No option of kombu or
Celery does that: a malformed entry would end the worker.
"""

import base64
import logging
from collections.abc import Callable
from queue import Empty
from typing import Any
from urllib.parse import quote

from kombu.transport import TRANSPORT_ALIASES, redis
from kombu.utils.url import as_url
from redis.connection import parse_url

from bus.connection import timeouts
from bus.topics import COUNTS, TASKS_IGNORED

CONTENT_TYPE = "application/x-ace-signed"
TRANSPORT_ALIASES["ace"] = "bus.broker:Transport"

log = logging.getLogger(__name__)


def broker_settings(redis_url: str, decode: Callable[[bytes], object]) -> dict[str, Any]:
    """Parses the URL with redis-py. kombu has no `unix://`, and checks no certificate by itself."""
    given = {"db": 0} | timeouts(redis_url) | parse_url(redis_url)  # type: ignore[no-untyped-call]
    login = given.get("username"), given.get("password")
    if "path" in given:
        url = as_url("ace+socket", None, None, *login, quote(given["path"][1:]))
        url += f"?virtual_host={given['db']}"
    else:
        url = as_url("redis", given.get("host"), given.get("port"), *login, str(given["db"]))
    tls = {"ssl_cert_reqs": "required"} | {k: v for k, v in given.items() if k.startswith("ssl_")}
    return {
        "broker_read_url": url,  # CELERY_BROKER_URL in the environment would override `broker_url`
        "broker_write_url": url,
        "broker_use_ssl": redis_url.startswith("rediss://") and tls,
        "broker_transport": "ace",
        "broker_transport_options": {
            **{name: value for name, value in given.items() if name.startswith("socket_")},
            "ack_emulation": False,  # it would run the tasks of a dead worker again, an hour late
            "health_check_interval": 0,  # TCP keepalive finds a lost server
            "decode": decode,
        },
    }


class Channel(redis.Channel):
    def _brpop_read(self, **options: Any) -> Any:
        try:
            return super()._brpop_read(**options)  # type: ignore[misc]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            count = self.client.hincrby(COUNTS, TASKS_IGNORED)
            if count.bit_count() == 1:
                log.warning("Ignored a task (%d so far): %s", count, error)
            raise Empty from None


class Transport(redis.Transport):
    """The transport option `decode` checks a task's body, and raises ValueError if it is forged."""

    Channel = Channel
    client: Any

    def _deliver(self, message: Any, queue: str | None) -> None:
        # Celery would take a name in the headers over the one in the body, which alone is signed.
        if message["content-type"] != CONTENT_TYPE or "task" in message["headers"]:
            raise ValueError("it was not signed")
        self.client.transport_options["decode"](base64.b64decode(message["body"]))
        super()._deliver(message, queue)
