"""A worker's WorkerAgent on a real Redis, beside a real gateway."""

import asyncio
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path
from unittest import mock

from bus.catalog import Destination, Placement, ProgramOptions, log_name
from bus.topics import LOGS, WORKERS
from tests.parts import eventually
from workers.agent import WorkerAgent
from workers.settings import WorkerSettings


def placement(replica=0, model="org/model", runtime="vllm", worker="w", **options):
    return Placement(
        name=f"pool-{replica}",
        deployment="pool",
        worker=worker,
        model=model,
        runtime=runtime,
        program_options=ProgramOptions(**options),
    )


class RunningWorker:
    def __init__(self, rig, settings):
        self.rig, self.data_dir = rig, settings.data_dir
        self.agent = WorkerAgent(settings, rig.link, rig.secret)
        self._stopping = asyncio.Event()
        self._running = asyncio.create_task(self.agent.run(until=self._stopping))

    async def stop(self):
        self._stopping.set()
        await self._running

    async def want(self, *placements):
        pool = Destination(name="pool", hosted=True)
        await self.rig.publish(placements=placements, destinations=(pool,))

    async def engines(self):
        return [each for worker in await self.rig.link.present(WORKERS) for each in worker.engines]

    async def reach(self, *states, seconds=60):
        """Waits until the worker's engines are in exactly these states, and returns them."""

        async def reached():
            engines = await self.engines()
            return [engines] if tuple(each.status.state for each in engines) == states else None

        return (await eventually(reached, seconds))[0]

    async def served(self, count=1):
        await eventually(lambda: self.rig.gateways[0].healthy_endpoints("pool") == count)

    async def log(self, name="pool-0"):
        note = await self.rig.link.get_value(LOGS, log_name(name, ""))
        return "\n".join(note.lines) if note else ""


@asynccontextmanager
async def hosting(rig, executables, **settings):
    await rig.start(engines=0)
    offline = mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # names are made up
    with tempfile.TemporaryDirectory() as folder, offline:
        settings = WorkerSettings(
            name="w", data_dir=Path(folder), executables=executables, **settings
        )
        worker = RunningWorker(rig, settings)
        try:
            yield worker
        finally:
            await worker.stop()
