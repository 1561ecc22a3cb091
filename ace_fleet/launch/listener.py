"""Takes the public port before anything slow starts, so that a clash is known at once."""

import errno
import os
import socket

from click import ClickException

from workers.machine.ports import (
    LOOPBACK_NAMES,
    authority,
    bind,
    bind_preferring,
    from_this_machine,
)


def listen(host: str, port: int, *, or_any: bool = False) -> socket.socket:
    try:
        return (bind_preferring if or_any else bind)(host, port)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ClickException(
                f"Port {port} on {host} is already in use. Stop what holds it, or pass --port."
            ) from None
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
        raise ClickException(f"Cannot listen on {host}, port {port}: {reason}.") from None


def local_url(listener: socket.socket) -> str:
    """The URL at which this machine reaches the listener."""
    host, port = listener.getsockname()[:2]
    return f"http://{authority(from_this_machine(host), port)}"


def allowed_hosts(host: str) -> str:
    """The default ALLOWED_HOSTS. On loopback it has only local names, against DNS rebinding."""
    return "localhost,127.0.0.1,[::1]" if host in LOOPBACK_NAMES else "*"
