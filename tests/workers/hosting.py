"""A worker's Host on a real Redis, beside a real gateway."""

import asyncio
from contextlib import asynccontextmanager

from bus.catalog import Destination, Placement, ProgramOptions
from bus.topics import LOGS, WORKERS
from tests.parts import eventually
from workers.host import Host


def placement(replica=0, model="org/model", runtime="vllm", worker="w", **options):
    return Placement(
        name=f"pool-{replica}",
        deployment="pool",
        worker=worker,
        model=model,
        runtime=runtime,
        program_options=ProgramOptions(**options),
    )


class Hosting:
    def __init__(self, rig, host):
        self.rig, self.host = rig, host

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
        note = await self.rig.link.read_note(LOGS, name)
        return "\n".join(note.lines) if note else ""


@asynccontextmanager
async def hosting(rig, executables):
    await rig.start(engines=0)
    host, stopping = Host("w", "127.0.0.1", rig.link, rig.secret, executables), asyncio.Event()
    running = asyncio.create_task(host.run(until=stopping))
    try:
        yield Hosting(rig, host)
    finally:
        stopping.set()
        await running
