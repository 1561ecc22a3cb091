"""Real clients from npm, each in an empty home, against a gateway and a scripted engine."""

import asyncio
import contextlib
import os
import signal
from pathlib import Path

import pytest

from fleet.pages.recipes import Connection
from tests.gateway.conftest import rig
from tests.real_clients.scripted_model import play

__all__ = ["rig"]

NODE_MODULES = Path(__file__).parent / "node_modules"
WINDOW = 98_304
RUN_SECONDS = 120


@pytest.fixture
async def engine(rig):
    engine = await rig.start(max_model_len=WINDOW)
    play(engine)
    return engine


@pytest.fixture
def connection(rig, engine):
    return Connection(rig.url, "key", "chat", WINDOW)


@pytest.fixture
def home(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path


@pytest.fixture
async def run(home):
    """Runs a shell command in the home's project, and returns its output.

    A call to any other host goes to a proxy of the test's own, which hangs up.
    """
    proxy = await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", 0)
    proxy_url = f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
    environment = {
        "HOME": str(home),
        "PATH": f"{NODE_MODULES / '.bin'}{os.pathsep}{os.environ['PATH']}",
        "DO_NOT_TRACK": "1",
        **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), proxy_url),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1"),
    }

    async def run(command, **variables):
        process = await asyncio.create_subprocess_shell(
            command,
            cwd=home / "project",
            env=environment | variables,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
        try:
            output, errors = await asyncio.wait_for(process.communicate(), RUN_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        assert process.returncode == 0, (output + errors).decode()
        return output.decode()

    async with proxy:
        yield run
