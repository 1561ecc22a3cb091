"""The Celery worker. An engine is its child process, never a task: a bootstep runs the agent."""

import asyncio
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any

from celery import Celery, bootsteps

from bus.link import Link
from bus.secret import Secret
from bus.tasks import celery_settings, run_worker
from bus.topics import RESTART_ENGINES_TASK, worker_queue
from workers.agent import WorkerAgent
from workers.monitoring import monitored
from workers.settings import WorkerSettings

log = logging.getLogger(__name__)


class AgentThread(threading.Thread):
    """Runs the agent's event loop beside Celery's, so that engines outlast a broker outage."""

    def __init__(self, agent: WorkerAgent, link: Link, listener: socket.socket) -> None:
        super().__init__(name="agent", daemon=True)
        self.failed = False
        self._link = link
        self._agent = agent
        self._listener = listener
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()

    def run(self) -> None:
        try:
            self._loop.run_until_complete(self._serve())
        except Exception:
            log.exception("The worker cannot host engines any more, and is stopping.")
            self.failed = True
            os.kill(os.getpid(), signal.SIGTERM)

    async def _serve(self) -> None:
        async with self._link, monitored(self._agent, self._listener):
            await self._agent.run(until=self._stopping)

    def restart_engines(self, deployment: str, then: Callable[[], None]) -> None:
        """Returns at once: a model may load for minutes, and Celery waits for its tasks to stop."""

        async def restart() -> None:
            if await self._agent.restart(deployment):
                await asyncio.to_thread(then)

        asyncio.run_coroutine_threadsafe(restart(), self._loop)

    def finish(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        self.join()


def serve(settings: WorkerSettings, listener: socket.socket, redis_url: str, secret: Secret) -> int:
    """Runs until SIGINT or SIGTERM, and returns the exit status."""
    link = Link(redis_url, secret)
    agent = AgentThread(WorkerAgent(settings, link, secret), link, listener)

    class AgentBootstep(bootsteps.StartStopStep):
        def start(self, parent: Any) -> None:
            agent.start()

        def stop(self, parent: Any) -> None:
            agent.finish()

    app = Celery("workers", fixups=[])  # its one fixup would import Django
    app.conf.update(celery_settings(redis_url, secret))
    app.steps["worker"].add(AgentBootstep)

    @app.task(name=RESTART_ENGINES_TASK)
    def restart_engines(deployment: str, later_workers: list[str]) -> None:
        def notify_next_worker() -> None:
            if later_workers:
                queue = worker_queue(later_workers[0])
                app.send_task(RESTART_ENGINES_TASK, [deployment, later_workers[1:]], queue=queue)

        agent.restart_engines(deployment, then=notify_next_worker)

    return run_worker(app, worker_queue(settings.name)) or int(agent.failed)
