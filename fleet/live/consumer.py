"""/ws/cache: sends the live trees to a browser or script that may see the whole fleet."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from channels.db import database_sync_to_async
from channels.generic.websocket import AsyncWebsocketConsumer
from django.conf import settings
from django.contrib.auth import get_user
from django.db import Error as DatabaseError
from django.http import HttpRequest, parse_cookie
from django.http.request import split_domain_port, validate_host

from fleet.access.visibility import EVERYTHING, visible_to
from fleet.live.tree_mirrors import tree_mirrors
from fleet.models import ApiToken

RECHECK_SECONDS = 1.0
SIGNED_OUT = 4401


class CacheConsumer(AsyncWebsocketConsumer):
    _tasks: tuple[asyncio.Task[None], ...] = ()

    async def __call__(self, *connection: Any) -> None:
        try:
            await super().__call__(*connection)
        finally:
            for task in self._tasks:
                task.cancel()

    async def connect(self) -> None:
        if not await self._admitted():
            await self.close()
            return
        await self.accept()
        self._tasks = asyncio.create_task(self._feed()), asyncio.create_task(self._recheck())

    async def _feed(self) -> None:
        # The server raises one of these if the browser leaves while a frame is on its way.
        with tree_mirrors.subscribe() as queue, suppress(OSError, RuntimeError):
            while True:
                await self.send(await queue.next_frame())

    async def _recheck(self) -> None:
        """An open socket must not outlive the login, token or role that opened it."""
        while True:
            await asyncio.sleep(RECHECK_SECONDS)
            with suppress(DatabaseError):
                if not await self._admitted():
                    await self.close(SIGNED_OUT)
                    return

    async def _admitted(self) -> bool:
        headers = {name.decode(): text.decode("latin-1") for name, text in self.scope["headers"]}
        admitted: bool = await database_sync_to_async(_admits)(headers)
        return admitted


class UnknownSocket(AsyncWebsocketConsumer):
    async def connect(self) -> None:
        await self.close()


def _admits(headers: Mapping[str, str]) -> bool:
    if ApiToken.from_authorization(headers.get("authorization", "")):
        return True
    return _same_origin(headers) and _sees_everything(headers.get("cookie", ""))


def _same_origin(headers: Mapping[str, str]) -> bool:
    """Checks the Origin header, since browsers send the session cookie from any site's page."""
    host = headers.get("host", "").lower()
    if headers.get("origin") in settings.CSRF_TRUSTED_ORIGINS:  # a proxy may rewrite the host
        return True
    try:
        origin = urlsplit(headers.get("origin", "")).netloc.lower()
    except ValueError:
        return False
    return origin == host and validate_host(split_domain_port(host)[0], settings.ALLOWED_HOSTS)


def _sees_everything(cookies: str) -> bool:
    """A tree's nodes belong to tenants, not to keys, so no part of one is a member's own."""
    request = HttpRequest()
    session_key = parse_cookie(cookies).get(settings.SESSION_COOKIE_NAME)
    request.session = import_module(settings.SESSION_ENGINE).SessionStore(session_key)
    user = get_user(request)
    return user.is_authenticated and visible_to(user) == EVERYTHING
