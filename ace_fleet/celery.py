"""The control plane's Celery app."""

from celery import Celery

from ace_fleet.environment import require_redis_url, require_secret
from bus.tasks import celery_settings


def start_celery() -> Celery:
    """Makes the app that `fleet` sends its tasks through."""
    app = Celery("fleet", fixups=[])  # Django's would connect to SQL anew for each task
    app.conf.update(celery_settings(require_redis_url(), require_secret()))
    app.set_default()
    return app
