"""Restarts a deployment's engines, and reads their logs."""

from celery import current_app

from bus.catalog import log_name
from bus.topics import LOGS, RESTART_ENGINES_TASK, WORKERS, worker_queue
from fleet.audit.changes import Change
from fleet.audit.log import record
from fleet.clients.bus import on_bus
from fleet.models import Deployment

_TASK_SECONDS = 60  # a worker that is down for longer restarts its engines anyway


def restart(deployment: Deployment) -> list[str]:
    """Starts a rolling restart, and returns its workers. Each passes the task on to the next."""
    live = on_bus(lambda link: link.present(WORKERS))
    workers = [worker.name for worker in live if worker.name in deployment.placed_on]
    if workers:
        current_app.send_task(
            RESTART_ENGINES_TASK,
            [deployment.name, workers[1:]],
            queue=worker_queue(workers[0]),
            expires=_TASK_SECONDS,
            retry=False,
        )
        record(Change("restarted", "deployment", deployment.name))
    return workers


def log_lines(deployment: Deployment, replica: int) -> tuple[str, ...]:
    name = log_name(deployment.engine_name(replica), deployment.uid)
    log = on_bus(lambda link: link.get_value(LOGS, name))
    return log.lines if log else ()
