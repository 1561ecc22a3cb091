"""The jobs that run beside the web server. Import it after `django.setup()`."""

import asyncio
import gc
import logging
from collections.abc import Awaitable, Callable

from fleet.clients.bus import open_link
from fleet.clients.gateway import configured_gateway_url
from fleet.deployments.reconcile import reconcile_forever
from fleet.deployments.resolver import Resolver
from fleet.live.observer import observe
from fleet.live.tree_mirrors import tree_mirrors
from fleet.pins.reconciler import PinReconciler
from fleet.usage.sharing import sample_forever
from fleet.usage.spending import publish_forever
from fleet.webhooks.alerts import check_alerts_forever

Job = Callable[[], Awaitable[None]]

_RESTART_SECONDS = 1.0
_SECONDS_BETWEEN_COLLECTIONS = 300.0

log = logging.getLogger(__name__)


async def run_background(own_url: str) -> None:
    """Runs until cancelled, on the event loop that serves the control plane at `own_url`."""
    gateway_url = configured_gateway_url() or own_url
    async with open_link() as link, asyncio.TaskGroup() as tasks:
        jobs: dict[str, Job] = {
            "reconciler": lambda: reconcile_forever(link),
            "resolver": lambda: Resolver(link).run(),
            "sampler": lambda: sample_forever(tree_mirrors),
            "spending publisher": lambda: publish_forever(link),
            "observer": lambda: observe(link, tree_mirrors),
            "pin reconciler": lambda: PinReconciler(link, tree_mirrors, gateway_url).run(),
            "alert check": lambda: check_alerts_forever(link, tree_mirrors),
            "garbage collector": _collect_garbage_forever,
        }
        for name, job in jobs.items():
            tasks.create_task(_keep_running(name, job))


async def _collect_garbage_forever() -> None:
    """Frees the reference cycles that Django's requests leave.

    Python waits until its old objects have grown by a quarter. Beside the observer's many objects,
    that takes hours on a quiet fleet.
    """
    while True:
        await asyncio.sleep(_SECONDS_BETWEEN_COLLECTIONS)
        gc.collect()


async def _keep_running(name: str, job: Job) -> None:
    """A fault in one job must not end the others, or a gateway that shares the process."""
    while True:
        try:
            await job()
        except Exception:
            log.exception("The %s failed, and starts again.", name)
        await asyncio.sleep(_RESTART_SECONDS)
