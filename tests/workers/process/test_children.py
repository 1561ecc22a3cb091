import subprocess
import sys
from asyncio.subprocess import PIPE

import psutil

from benchmarks.rig.process import alive
from tests.parts import wait_for
from workers.process.children import Children

STUBBORN = """
import signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "600"]).pid, flush=True)
time.sleep(600)
"""

PARENT = """
import asyncio
from workers.process.children import Children

async def main():
    async with Children() as children, children.run(["sleep", "600"], grace_seconds=1):
        print("started", flush=True)
        await asyncio.sleep(600)

asyncio.run(main())
"""


async def test_a_child_that_ignores_sigterm_is_killed_with_its_own_children():
    command = [sys.executable, "-c", STUBBORN]
    async with (
        Children() as children,
        children.run(command, grace_seconds=0.1, stdout=PIPE) as child,
    ):
        grandchild = psutil.Process(int(await child.stdout.readline()))
    assert child.returncode == -9
    wait_for(lambda: not alive([grandchild]))


def test_children_end_when_their_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        family = psutil.Process(parent.pid).children()
        parent.kill()
    assert len(family) == 2  # the reaper and the child
    wait_for(lambda: not alive(family))
