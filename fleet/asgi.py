"""The control plane as a server runs it. Import it after `django.setup()`."""

from typing import Any

from channels.routing import ProtocolTypeRouter, URLRouter
from django.core.asgi import get_asgi_application
from django.urls import re_path

from fleet.access.body_limit import BodyLimit
from fleet.live.consumer import CacheConsumer, UnknownSocket


def _socket(pattern: str, consumer: Any) -> Any:
    """Channels routes with Django's `re_path`, whose stubs know only views."""
    return re_path(pattern, consumer.as_asgi())


_pages = BodyLimit(get_asgi_application())
_sockets = URLRouter([_socket(r"^ws/cache/?$", CacheConsumer), _socket(r"", UnknownSocket)])
application = ProtocolTypeRouter({"http": _pages, "websocket": _sockets})
