"""The live cache page in Chromium, fed by a real tree of 50,000 nodes at 2,000 events a second.

    python -m benchmarks.console.live_page

Runs twice: alone, then beside sockets that never read. Exits with 1 if a change took over half a
second to be painted, the page was not smooth, or it does not add up to the tree.
"""

import argparse
import asyncio
import random
import shutil
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from benchmarks.rig.running_fleet import RunningFleet
from bus.cache import TreeReport
from bus.link import Link
from bus.presence import EngineStatus, HostedEngine, WorkerHeartbeat
from bus.secret import Secret
from bus.topics import TREES, WORKERS, Heartbeats
from radix_cache import FULL, Evict, Insert, Prefix, RadixTree, Segments
from tests.browser import signed_in
from tests.parts import SECRET_KEY, RedisServer
from workers.engine.cache.journal import TreeJournal

URL = "http://127.0.0.1:9"  # only a name: no rule leads there
PASSWORD = "a password for the benchmark"
REPORT_SECONDS = 0.05  # as an engine's
CAPACITY = 20_000_000  # each report adds its number to this, so that the page shows which it has
LAG_LIMIT_MS, FRAME_LIMIT_MS = 500, 50

_WATCH = """() => {
    const seen = (window.seen = { frames: [], paints: [] });
    const gauge = document.querySelector('#gauges [data-show="occupancy"]');
    const frame = (now) => (seen.frames.push(now), requestAnimationFrame(frame));
    requestAnimationFrame(frame);
    new MutationObserver(() => {
        const capacity = Number(gauge.textContent.split(" ")[2].replaceAll(",", ""));
        requestAnimationFrame(() => setTimeout(() => seen.paints.push([capacity, Date.now()])));
    }).observe(gauge, { childList: true });
}"""


class Engine:
    """Conversations behind 20 system prompts of 4 tenants, in the engines' own tree and journal."""

    def __init__(self, redis_url: str, nodes: int) -> None:
        self.journal = TreeJournal()
        self.tree = RadixTree(Segments(CAPACITY), on_event=self.journal.record)
        self.begun_at: list[float] = []  # for each report, when its first change was made
        self._redis_url = redis_url
        self._nodes = nodes
        self._random = random.Random(1)
        self._ids = count(100)
        self._conversations: list[list[int]] = [[] for _ in range(500)]
        while self.tree.node_count < nodes:
            self._serve()

    async def join(self) -> None:
        status = EngineStatus(state="ready", url=URL)
        engine = HostedEngine(name="e", deployment="bench", model="m", device="cpu", status=status)
        beat = WorkerHeartbeat(name="bench", host="h", engines=(engine,))
        async with Link(self._redis_url, Secret(SECRET_KEY)) as link:
            await link.announce(Heartbeats(WORKERS.key, WorkerHeartbeat, 600), beat.name, beat)
            await self._report(link, time.time(), whole=True)

    async def run(self, seconds: float, rate: int) -> float:
        """Returns the events a second that it reported."""
        start, events, requests = time.time(), 0, 0
        async with Link(self._redis_url, Secret(SECRET_KEY)) as link:
            while (begun := time.time()) < start + seconds:
                due = rate * (begun + REPORT_SECONDS - start) - events
                for _ in range(round(due * (requests + 1) / (events + 3))):
                    self._serve()
                    requests += 1
                await asyncio.sleep(begun + REPORT_SECONDS - time.time())
                events += await self._report(link, begun)
        return events / (time.time() - start)

    def _serve(self) -> None:
        turns, now = self._random.choice(self._conversations), time.time()
        if not turns or self._random.random() < 0.12:
            turns[:] = [self._random.randrange(20)]
        turns.append(next(self._ids))
        prefix = Prefix(turns, f":team-{turns[0] % 4}")
        lease = self.tree.acquire(prefix, now)
        sizes = [2000 if each < 20 else 50 + each * 37 % 500 for each in turns[lease.length :]]
        self.tree.insert(Insert(prefix, {FULL: np.array(sizes, np.int64)}, now, lease=lease))
        self.tree.release(lease, now)
        while self.tree.node_count > self._nodes:
            self.tree.evict(Evict(1, now, trim=False))

    async def _report(self, link: Link, begun: float, whole: bool = False) -> int:
        changes = self.journal.changes(whole=whole)
        report = TreeReport(
            endpoint=URL,
            boot_id="bench",
            sequence=len(self.begun_at),
            whole=whole,
            at=time.time(),
            capacity_tokens=CAPACITY + len(self.begun_at),
            nodes=changes.nodes,
            removed=changes.removed,
            events=changes.events,
        )
        self.begun_at.append(begun)
        await link.publish(TREES, [report])
        return len(changes.events)


def stalled_socket(fleet: RunningFleet) -> socket.socket:
    address = urlsplit(fleet.url)
    connection = socket.create_connection((address.hostname, address.port or 0))
    connection.sendall(
        f"GET /ws/cache HTTP/1.1\r\nHost: {address.netloc}\r\nUpgrade: websocket\r\n"
        "Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
        f"Sec-WebSocket-Key: {'A' * 22}==\r\nAuthorization: Bearer {fleet.token}\r\n\r\n".encode()
    )
    assert b" 101 " in connection.recv(64)
    return connection


def run_in_thread(coroutine: Any) -> Any:
    """Playwright keeps an event loop running on this thread."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()


def measure(label: str, page: Any, engine: Engine, seconds: float, rate: int) -> bool:
    first = len(engine.begun_at)
    page.evaluate("() => { seen.frames.length = seen.paints.length = 0; }")
    reached = run_in_thread(engine.run(seconds, rate))
    page.wait_for_timeout(2 * LAG_LIMIT_MS)
    seen = page.evaluate("seen")
    lags = [
        min((at for shown, at in seen["paints"] if shown >= CAPACITY + number), default=np.inf)
        - 1000 * engine.begun_at[number]
        for number in range(first, len(engine.begun_at))
    ]
    gaps = np.diff(seen["frames"])
    nodes = page.locator('#totals [data-show="nodes"]').inner_text()
    used = page.locator('#gauges [data-show="occupancy"]').inner_text().split()[0]
    adds_up = (nodes, used) == (f"{engine.tree.node_count:,}", f"{engine.tree.used:,}")
    print(
        f"{label}: {nodes} nodes, {reached:,.0f} events/s; change to paint {np.median(lags):.0f} ms"
        f" median, {max(lags):.0f} ms worst; {1000 / gaps.mean():.0f} frames/s, 99% within"
        f" {np.percentile(gaps, 99):.0f} ms, worst {gaps.max():.0f} ms; adds up: {adds_up}"
    )
    smooth = np.percentile(gaps, 99) <= FRAME_LIMIT_MS
    return bool(adds_up and smooth and max(lags) <= LAG_LIMIT_MS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=50_000)
    parser.add_argument("--rate", type=int, default=2_000, help="events a second")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--stalled", type=int, default=4, help="sockets, in the second run")
    parser.add_argument("--screenshot", type=Path)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer(shutil.which("redis-server")))
        settings = {"REDIS_URL": redis.url, "ACE_SECRET_KEY": SECRET_KEY}
        settings["ACE_ADMIN_PASSWORD"] = PASSWORD
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        fleet = stack.enter_context(RunningFleet(folder, "--no-engine", environment=settings))
        engine = Engine(redis.url, arguments.nodes)
        run_in_thread(engine.join())
        page = stack.enter_context(signed_in(fleet.url, PASSWORD))
        page.goto("/cache/")
        page.get_by_text(f"{engine.tree.used:,} of").wait_for()
        page.evaluate(_WATCH)
        passed = measure("Alone", page, engine, arguments.seconds, arguments.rate)
        for _ in range(arguments.stalled):
            stack.enter_context(stalled_socket(fleet))
        label = f"Beside {arguments.stalled} stalled sockets"
        passed &= measure(label, page, engine, arguments.seconds, arguments.rate)
        if arguments.screenshot:
            page.screenshot(path=arguments.screenshot)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
