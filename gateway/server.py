"""Runs the gateway as a server of its own, from REDIS_URL and ACE_SECRET_KEY."""

import contextlib
import gc
import logging
import os
import resource
from typing import Any

import uvicorn

from bus.secret import Secret
from gateway.app import Gateway
from gateway.downstream import ClientConnection

GRACE_SECONDS = 30  # for running requests, after SIGINT or SIGTERM
OPEN_FILES = 65_536
UVICORN_OPTIONS: dict[str, Any] = {
    "loop": "uvloop",
    "http": "httptools",
    "lifespan": "on",
    "interface": "asgi3",
    "log_level": "warning",
    "access_log": False,
    "server_header": False,
    "backlog": 4096,
    "timeout_keep_alive": 75,  # longer than a load balancer's 60, so that it closes first
    "timeout_graceful_shutdown": GRACE_SECONDS,
}


def serve(host: str, port: int, processes: int = 1) -> None:
    uvicorn.run(
        f"{__name__}:{application.__name__}",
        factory=True,
        host=host,
        port=port,
        workers=processes,
        ws="none",
        proxy_headers=False,
        **{**UVICORN_OPTIONS, "http": ClientConnection},
    )


def application() -> Gateway:
    """Called once in each process."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    allow_open_files()
    gateway = Gateway(os.environ["REDIS_URL"], Secret.from_environment())
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)  # requests leave no cycles, so frequent passes find nothing
    return gateway


def allow_open_files() -> None:
    """A stream takes two sockets, and many systems allow 1,024 unless asked for more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
