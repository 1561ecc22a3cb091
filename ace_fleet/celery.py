"""The control plane's Celery app."""

from celery import Celery

from ace_fleet.environment import require_redis_url, require_secret
from bus.tasks import celery_settings


def start_celery() -> Celery:
    """Creates the default Celery app, through which `fleet` sends its tasks."""
    app = Celery("fleet", fixups=[])  # Django's fixup would reconnect to SQL for each task
    app.conf.update(celery_settings(require_redis_url(), require_secret()))
    app.set_default()
    return app
