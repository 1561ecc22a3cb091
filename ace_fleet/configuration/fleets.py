"""The fleet that a command acts on: one behind a URL, or the one in this machine's data folder."""

import asyncio
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import aiohttp
from click import ClickException
from yarl import URL

from ace_fleet.data_folder import DataFolder, default_data_dir
from ace_fleet.database import existing_fleet, where
from ace_fleet.environment import setting

DEFAULT_URL = "http://127.0.0.1:8000"

_TIMEOUT = aiohttp.ClientTimeout(total=600, connect=10)

Document = dict[str, Any]


class Refused(Exception):
    """The fleet refused the document. `found` has the errors by path."""

    def __init__(self, found: dict[str, list[str]]) -> None:
        self.found = found


def find_fleet(url: str | None, token: str | None, data_dir: Path | None) -> "Remote | Local":
    """Chooses the fleet. With no flags, it is the one that a plain `ace-fleet up` started."""
    if data_dir and (url is not None or token):
        raise ClickException("Give --data-dir, or else --url and its token, but not both.")
    if url is not None or token:
        return Remote(DEFAULT_URL if url is None else url, token or setting("ACE_ADMIN_TOKEN"))
    folder = (data_dir or default_data_dir()).expanduser()
    if setting("DATABASE_URL") or os.access(folder / "fleet.sqlite3", os.R_OK):
        return Local(folder.resolve())
    if setting("ACE_ADMIN_TOKEN") and not data_dir:
        return Remote(DEFAULT_URL, setting("ACE_ADMIN_TOKEN"))
    raise ClickException(
        f"No fleet can be read in {folder}. Pass the --data-dir that `ace-fleet up` was given, "
        "or a running fleet's --url with ACE_ADMIN_TOKEN set."
    )


class Remote:
    def __init__(self, url: str, token: str) -> None:
        self._url = _console_url(url.strip())
        self._token = token.strip().removeprefix("Bearer ")
        if not (self._token and self._token.isascii() and self._token.isprintable()):
            raise ClickException(
                "Set ACE_ADMIN_TOKEN, or pass --token: the first start printed one, and the "
                "console makes more under API tokens. On the fleet's own machine, leave out "
                "--url, and none is needed."
            )

    def __str__(self) -> str:
        return str(self._url)

    def export(self) -> Document:
        return asyncio.run(self._call("GET", "version"))

    def apply(self, document: Document, **options: bool) -> Document:
        query = {name: json.dumps(value) for name, value in options.items()}
        return asyncio.run(self._call("POST", "changes", json=document, params=query))

    async def _call(self, method: str, expected_field: str, **request: Any) -> Document:
        url, headers = (
            self._url / "api/v1/configuration",
            {"Authorization": f"Bearer {self._token}"},
        )
        try:
            async with aiohttp.request(
                method, url, headers=headers, allow_redirects=False, timeout=_TIMEOUT, **request
            ) as reply:
                body = await reply.json() if reply.content_type == "application/json" else {}
        except aiohttp.ClientConnectorError as error:
            raise ClickException(f"{error}. Is the fleet running at --url {self}?") from None
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            problem = f"No whole reply came from {self} ({error or 'timed out'})."
            raise ClickException(f"{problem} --dry-run shows what is left to apply.") from None
        match reply.status, body:
            case 200, dict(found) if expected_field in found:
                return found
            case _, {"detail": str(detail)}:
                raise ClickException(f"{self} answered {reply.status}: {detail}")
            case 400, dict(found) if found and all(type(v) is list for v in found.values()):
                raise Refused(found)
        moved = f", pointing to {reply.headers['Location']}" if "Location" in reply.headers else ""
        raise ClickException(
            f"{self} answered {reply.status}{moved}. Pass the console's own address as --url."
        )


def _console_url(typed: str) -> URL:
    base = typed.rstrip("/").removesuffix("/v1").removesuffix("/api")
    try:
        url = URL(base if "://" in base else f"http://{base}")
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host or url.user or url.password:
        raise ClickException(f"--url must be the console's address, such as {DEFAULT_URL}")
    return url


class Local:
    """A fleet reached through its database, with no token. A running one picks up changes."""

    def __init__(self, folder: Path) -> None:
        self._folder = DataFolder(folder)

    def __str__(self) -> str:
        return where(self._folder)

    def export(self) -> Document:
        with self._database():
            from fleet.configuration.document import export

            return export()

    def apply(self, document: Document, **options: bool) -> Document:
        with self._database():
            from fleet.configuration.document import DocumentErrors, apply

            try:
                return asdict(apply(document, **options))
            except DocumentErrors as errors:
                raise Refused(errors.found) from None

    @contextmanager
    def _database(self) -> Iterator[None]:
        with existing_fleet(self._folder):
            from django.db import connection

            from fleet.db.schema import Schema

            if Schema(connection).pending:
                raise ClickException(
                    f"The database in {self} is from an older version. Start the fleet once first."
                )
            yield
