"""Settings, ASGI and Celery wiring, and the `ace-fleet` command."""
