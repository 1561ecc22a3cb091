"""Turns the control plane's failures into JSON replies that say what to do."""

import logging
import re
from typing import Any

from django.db import OperationalError
from kombu.exceptions import OperationalError as BrokerError
from rest_framework.response import Response
from rest_framework.views import exception_handler

from bus.link import BusError
from fleet.access.throttle import TooManyAttempts
from fleet.catalog.removal import InUse

_DISK_FULL = re.compile("disk is full|No space left on device")  # SQLite's words, and PostgreSQL's

log = logging.getLogger(__name__)


def explain(error: Exception, context: dict[str, Any]) -> Response | None:
    match error:
        case InUse():
            return Response({"detail": str(error)}, status=409)
        case TooManyAttempts():
            headers = {"Retry-After": str(error.seconds)}
            return Response({"detail": str(error)}, status=429, headers=headers)
        case BusError() | BrokerError():
            return _unavailable("Redis", error)
        case OperationalError() if _DISK_FULL.search(str(error)):
            log.warning("The database's disk is full: %s", error)
            detail = "The database's disk is full, so nothing was saved. Make room, and try again."
            return Response({"detail": detail}, status=503)
        case OperationalError():
            return _unavailable("The database", error)
    return exception_handler(error, context)


def _unavailable(what: str, error: Exception) -> Response:
    log.warning("%s cannot be reached: %s", what, error)
    return Response({"detail": f"{what} cannot be reached. Try again once it is back."}, status=503)
