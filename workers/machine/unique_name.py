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

# By the first, its own heartbeat has replaced that of its last run.
_LOOKS, _SECONDS_BETWEEN_LOOKS = 5, 1.7

log = logging.getLogger(__name__)


class NameTaken(Exception):
    """The message gives the way out."""


@contextmanager
def claimed_name(wanted: str | None, redis_url: str, secret: Secret) -> Iterator[str]:
    """`wanted`, or else the host's name, numbered from the second worker of this machine on."""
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


async def report_namesake(link: Link, heartbeat: Callable[[], WorkerHeartbeat]) -> None:
    """One on another machine shows only in Redis, where the two overwrite each other."""
    for _ in range(_LOOKS):
        await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        own = heartbeat()
        with suppress(BusError):
            for other in await link.present(WORKERS):
                if other.name == own.name and other.url != own.url:
                    log.error(
                        "The worker at %s is named %s too. Give one of them another --name.",
                        *(other.url, own.name),
                    )
                    return
