"""A worker kills an engine that has frozen, and spares one that answers or computes."""

import asyncio
import signal
import sys

import pytest

from workers.process import watchdog
from workers.process.children import Children
from workers.process.log_tail import LogTail
from workers.process.watchdog import Watchdog

LISTEN = """
import http.server, time
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
print(server.server_port, flush=True)
"""


@pytest.mark.parametrize(
    ("then", "killed"),
    [("time.sleep(300)", True), ("server.serve_forever()", False), ("while True: pass", False)],
)
async def test_an_engine_is_killed_only_if_it_neither_answers_nor_uses_cpu(
    monkeypatch, then, killed
):
    monkeypatch.setattr(watchdog, "CHECK_SECONDS", 0.3)
    if sys.platform == "linux":  # as if it were starved: it is spared only as runnable
        monkeypatch.setattr(watchdog, "_cpu_seconds", lambda process: 0.0)
    command = [sys.executable, "-c", LISTEN + then]
    async with (
        Children() as children,
        children.run(command, grace_seconds=0, stdout=asyncio.subprocess.PIPE) as engine,
    ):
        port = int(await engine.stdout.readline())
        with Watchdog(engine, "127.0.0.1", LogTail(hidden="secret", echo=False)) as watch:
            watch.watch(f"http://127.0.0.1:{port}")
            verdict_due = (watchdog.FAILURE_THRESHOLD + 2) * watchdog.CHECK_SECONDS
            ending = asyncio.create_task(engine.wait())
            await asyncio.wait([ending], timeout=30 if killed else verdict_due)
        assert engine.returncode == (-signal.SIGKILL if killed else None)
