"""Runs the gateway as a server of its own, from REDIS_URL and ACE_SECRET_KEY."""

import contextlib
import gc
import os
import resource
import tempfile
from pathlib import Path
from typing import Any

import uvicorn

from bus.logs import start_logging
from bus.secret import Secret
from gateway.app import Gateway
from gateway.http_protocol import HttpProtocol

GRACE_SECONDS = 30  # for running requests, after SIGINT or SIGTERM
OPEN_FILES = 65_536
_SIBLINGS_VARIABLE = "_ACE_GATEWAY_SIBLINGS"  # uvicorn gives its processes no arguments
UVICORN_OPTIONS: dict[str, Any] = {
    "loop": "uvloop",
    "http": HttpProtocol,
    "lifespan": "on",
    "interface": "asgi3",
    "log_config": None,
    "log_level": "warning",
    "access_log": False,
    "server_header": False,
    "backlog": 4096,
    "timeout_keep_alive": 75,  # longer than a load balancer's 60, so that it closes first
    "timeout_graceful_shutdown": GRACE_SECONDS,
}


def serve(host: str, port: int, processes: int = 1) -> None:
    start_logging("gateway")
    with contextlib.ExitStack() as stack:
        if processes > 1:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ace-gateway-"))
            os.environ[_SIBLINGS_VARIABLE] = folder
        uvicorn.run(
            f"{__name__}:{application.__name__}",
            factory=True,
            host=host,
            port=port,
            workers=processes,
            ws="none",
            proxy_headers=False,
            **UVICORN_OPTIONS,
        )


def application() -> Gateway:
    """Called once in each process."""
    start_logging("gateway")
    allow_open_files()
    folder = Path(os.environ[_SIBLINGS_VARIABLE]) if _SIBLINGS_VARIABLE in os.environ else None
    gateway = Gateway(os.environ["REDIS_URL"], Secret.from_environment(), folder)
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)  # requests leave no cycles, so frequent passes find nothing
    return gateway


def allow_open_files() -> None:
    """A stream takes two sockets, and many systems allow 1,024 unless asked for more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
