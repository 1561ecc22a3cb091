"""Keeps two workers of one fleet from running under one name, and so from sharing its engines."""

import asyncio
import fcntl
import hashlib
import logging
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from bus.link import BusError, Link
from bus.presence import WorkerHeartbeat
from bus.secret import Secret
from bus.topics import WORKERS

# By the first check, this worker's heartbeat has replaced the one from its previous run.
_CHECKS, _SECONDS_BETWEEN_CHECKS = 5, 1.7

log = logging.getLogger(__name__)


class NameTaken(Exception):
    """Another worker of this fleet runs on this machine under the wanted name."""


@contextmanager
def claimed_name(wanted: str | None, redis_url: str, secret: Secret) -> Iterator[str]:
    """Locks the name `wanted`, or else the first free one of HOSTNAME, HOSTNAME-2 and so on."""
    host = socket.gethostname()
    for name in [wanted] if wanted else chain([host], (f"{host}-{n}" for n in count(2))):
        digest = hashlib.sha256(secret.derive("worker name") + ascii((redis_url, name)).encode())
        path = Path(tempfile.gettempdir(), f"ace-worker-{digest.hexdigest()[:24]}.lock")
        with path.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            try:
                yield name
            finally:
                path.unlink(missing_ok=True)
            return
    raise NameTaken(f"A worker named {wanted} runs on this machine. Pass another --name.")


async def report_duplicate_name(link: Link, heartbeat: Callable[[], WorkerHeartbeat]) -> None:
    """Logs an error if a worker on another machine sends heartbeats under this one's name."""
    for _ in range(_CHECKS):
        await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
        own = heartbeat()
        with suppress(BusError):
            for other in await link.present(WORKERS):
                if other.name == own.name and other.url != own.url:
                    log.error(
                        "The worker at %s is named %s too. Give one of them another --name.",
                        *(other.url, own.name),
                    )
                    return
