"""The Celery app that hosts engines as child processes."""
