"""How long each console page takes with 5,000 keys, 500 members and millions of requests.

Pages are found by following links, as an admin and as a member, and fetched over a socket. The
exit status is 1 if any answer, the first included, fails or takes longer than the limit.
"""

import argparse
import gc
import html
import math
import os
import re
import shutil
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode, urljoin, urlsplit
from uuid import uuid4

import django
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.urls import resolve

from tests.parts import SECRET_KEY, RedisServer

LIMIT_MS = 300
FETCHES = 5
_LINK = re.compile(r'(?:href|hx-get)="([/?][^"#]*)')
_OTHER_VIEWS = ("window", "by")  # each value of these makes another page
# Worst cases, which no link leads to: filters that little or nothing matches.
_SEARCHES = (
    "/requests/?dev_key=200&status=502",
    "/requests/?dev_key=1&tenant=team-2",
    "/requests/?model_alias=model-1&status=200&miss_reason=skill_off",
    "/requests/?tenant=nobody",
    "/keys/?q=nobody",
    "/keys/?model=model-1",
)


Form = dict[str, str]


class Timing(NamedTuple):
    path: str
    label: str
    median_ms: float
    worst_ms: float
    queries: int


def kind_of(link: str) -> tuple[object, ...]:
    parts = urlsplit(link)
    query = {name: value * (name in _OTHER_VIEWS) for name, value in parse_qsl(parts.query)}
    return resolve(parts.path).route, *sorted(query.items())


class Browser:
    def __init__(self, username: str, port: int) -> None:
        from fleet.models import User

        self._client = Client(headers={"host": "localhost"})
        self._client.force_login(User.objects.get(username=username))
        self._client.get("/keys/new/")  # sets the CSRF cookie; and a process loads its modules once
        self._socket = HTTPConnection("127.0.0.1", port)

    def time(self, path: str, form: Callable[[], Form] | None = None) -> tuple[Timing, str]:
        """Fetches a page, or posts a form to it, and returns the last answer too."""
        cookies = self._client.cookies
        headers = {
            "Cookie": "; ".join(f"{name}={morsel.value}" for name, morsel in cookies.items()),
            "X-CSRFToken": cookies["csrftoken"].value,
            "Content-Type": "application/x-www-form-urlencoded",
        }
        times = []
        for _ in range(FETCHES):
            body = urlencode(form()) if form else None
            started = time.perf_counter()
            self._socket.request("POST" if form else "GET", path, body, headers)
            reply = self._socket.getresponse()
            page = reply.read().decode()
            times.append(1000 * (time.perf_counter() - started))
        if reply.status >= 400 or "Nothing is saved yet" in page:
            print(f"{path} answered {reply.status}, or refused its form.", file=sys.stderr)
            times.append(math.inf)
        with CaptureQueriesContext(connection) as queries:
            self._client.post(path, form()) if form else self._client.get(path)
        label = f"{path} (POST)" if form else path
        return Timing(path, label, statistics.median(times), max(times), len(queries)), page


def crawl(browser: Browser) -> Iterator[Timing]:
    waiting, seen = deque(["/", *_SEARCHES]), {kind_of("/")}
    while waiting:
        path = waiting.popleft()
        timing, page = browser.time(path)
        yield timing
        for link in (urljoin(path, html.unescape(found)) for found in _LINK.findall(page)):
            if not link.startswith(("/static/", "/api/")) and kind_of(link) not in seen:
                seen.add(kind_of(link))
                waiting.append(link)


def change_keys(browser: Browser) -> Iterator[Timing]:
    """Makes keys and flips a skill. Each of these publishes the whole catalog."""
    from fleet.models import DevKey

    yield browser.time("/keys/new/", lambda: {"name": f"new-{uuid4()}", "tenant": "team-1"})[0]
    yield browser.time("/keys/1/skills/", lambda: {"skill": "prefix_kv_cache", "on": "on"})[0]
    DevKey.objects.filter(name__startswith="new-").delete()


def report(timings: list[Timing]) -> None:
    """A line for each route, with its slowest view."""
    routes: dict[object, list[Timing]] = {}
    for timing in timings:
        routes.setdefault((kind_of(timing.path)[0], timing.label == timing.path), []).append(timing)
    print(f"{'views':>5}{'median ms':>11}{'worst ms':>10}{'queries':>9}  slowest")
    for views in routes.values():
        slowest = max(views, key=lambda view: view.median_ms)
        worst, queries = max(view.worst_ms for view in views), max(view.queries for view in views)
        print(
            f"{len(views):>5}{slowest.median_ms:>11.0f}{worst:>10.0f}{queries:>9}  {slowest.label}"
        )


def run(arguments: Any) -> int:
    from benchmarks.console.history import fill
    from fleet.maintenance.bootstrap import prepare
    from fleet.models import RequestRecord
    from tests.fleet.control import PASSWORD, TOKEN, Server

    prepare(PASSWORD, TOKEN)
    fill(arguments.requests)
    if arguments.fill_only:
        return 0
    timings = []
    with Server() as server:
        for username in ("admin", "dev-1"):  # the member who has the busiest key
            browser = Browser(username, server.port)
            gc.freeze()  # as the web process does, once it has loaded
            theirs = [*crawl(browser), *change_keys(browser)]
            print(f"\nAs {username}:")
            report(theirs)
            timings += theirs
    worst = max(timing.worst_ms for timing in timings)
    stored = RequestRecord.objects.count()
    print(f"\n{len(timings)} pages, {stored:,} requests: at worst {worst:.0f} of {LIMIT_MS} ms.")
    return int(worst > LIMIT_MS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the database between runs: about 4 GB")
    parser.add_argument("--requests", type=int, default=5_000_000, help="over 30 days")
    parser.add_argument("--fill-only", action="store_true")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with RedisServer(shutil.which("redis-server") or "valkey-server") as redis:
        os.environ.update(
            DJANGO_SETTINGS_MODULE="ace_fleet.settings",
            ACE_DATA_DIR=str(arguments.folder),
            ACE_SECRET_KEY=SECRET_KEY,
            DATABASE_URL="",
            REDIS_URL=redis.url,
        )
        django.setup()
        return run(arguments)


if __name__ == "__main__":
    sys.exit(main())
