"""How long each console page takes with millions of requests recorded, and its SQL queries.

Pages are found by following links from the overview, and fetched over a socket. The exit status
is 1 if any answer, the first included, takes longer than the limit.
"""

import argparse
import html
import os
import re
import shutil
import statistics
import sys
import time
from collections import deque
from collections.abc import Iterator
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urljoin, urlsplit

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
# The log's worst cases, which no link leads to: filters that little or nothing matches.
_SEARCHES = (
    "/requests/?dev_key=200&status=502",
    "/requests/?dev_key=1&tenant=team-2",
    "/requests/?model_alias=model-1&status=200&miss_reason=skill_off",
    "/requests/?tenant=nobody",
)


class Timing(NamedTuple):
    path: str
    median_ms: float
    worst_ms: float
    queries: int


def kind_of(link: str) -> tuple[object, ...]:
    parts = urlsplit(link)
    query = {name: value * (name in _OTHER_VIEWS) for name, value in parse_qsl(parts.query)}
    return resolve(parts.path).route, *sorted(query.items())


def crawl(client: Client, port: int) -> Iterator[Timing]:
    socket = HTTPConnection("127.0.0.1", port)
    cookie = "; ".join(f"{name}={morsel.value}" for name, morsel in client.cookies.items())
    waiting, seen = deque(["/", *_SEARCHES]), {kind_of("/")}
    while waiting:
        path, times = waiting.popleft(), []
        for _ in range(FETCHES):
            started = time.perf_counter()
            socket.request("GET", path, headers={"Cookie": cookie})
            reply = socket.getresponse()
            page = reply.read().decode()
            times.append(1000 * (time.perf_counter() - started))
            if reply.status != 200:
                sys.exit(f"{path} answered {reply.status}.")
        with CaptureQueriesContext(connection) as queries:
            client.get(path)
        yield Timing(path, statistics.median(times), max(times), len(queries))
        for link in (urljoin(path, html.unescape(found)) for found in _LINK.findall(page)):
            if not link.startswith(("/static/", "/api/")) and kind_of(link) not in seen:
                seen.add(kind_of(link))
                waiting.append(link)


def report(timings: list[Timing]) -> None:
    """A line for each route, with its slowest view."""
    routes: dict[object, list[Timing]] = {}
    for timing in timings:
        routes.setdefault(kind_of(timing.path)[0], []).append(timing)
    print(f"{'views':>5}{'median ms':>11}{'worst ms':>10}{'queries':>9}  slowest")
    for views in routes.values():
        slowest = max(views, key=lambda view: view.median_ms)
        worst, queries = max(view.worst_ms for view in views), max(view.queries for view in views)
        print(
            f"{len(views):>5}{slowest.median_ms:>11.0f}{worst:>10.0f}{queries:>9}  {slowest.path}"
        )


def run(arguments: Any) -> int:
    from benchmarks.console.history import fill
    from fleet.maintenance.bootstrap import prepare
    from fleet.models import RequestRecord, User
    from tests.fleet.control import PASSWORD, TOKEN, Server

    prepare(PASSWORD, TOKEN)
    fill(arguments.requests)
    if arguments.fill_only:
        return 0
    client = Client(headers={"host": "localhost"})
    client.force_login(User.objects.get(username="admin"))
    client.get("/people/")  # a process loads its modules once
    with Server() as server:
        timings = list(crawl(client, server.port))
    report(timings)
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
