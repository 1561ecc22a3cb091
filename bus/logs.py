"""How every process logs: text for a person, or one JSON object a line for a collector."""

import json
import logging
import os
import re
from contextvars import ContextVar
from datetime import UTC, datetime

FORMATS = ("text", "json")
LEVELS = ("debug", "info", "warning", "error")

# Added to each line that the current task logs. `extra={"request_id": …}` does the same.
request_id: ContextVar[str] = ContextVar("request_id", default="")

_OUR_PACKAGES = ("ace_fleet", "bus", "fleet", "gateway", "ace_kernels", "workers", "__main__")
# Attributes of a log record that are not `extra` fields: logging's, Django's, Celery's, uvicorn's.
_NOT_FIELDS = {*vars(logging.makeLogRecord({})), "message", "request", "data", "color_message"}
# A stored response's id is its key. A client may send it in a path, which libraries log.
_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{40}")


class LogSettingError(ValueError):
    """ACE_LOG_FORMAT or ACE_LOG_LEVEL holds none of its choices."""


def start_logging(role: str) -> None:
    """Sends all logging to stderr. Libraries never say more than their warnings."""
    formatter = _JsonLines(role) if log_format() == "json" else _TextLines(role)
    level = logging.getLevelNamesMapping()[_choice("ACE_LOG_LEVEL", LEVELS, "warning").upper()]
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.captureWarnings(True)
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel(level)


def log_format() -> str:
    return _choice("ACE_LOG_FORMAT", FORMATS, "text")


def _choice(variable: str, choices: tuple[str, ...], default: str) -> str:
    value = os.environ.get(variable, "").strip().lower() or default
    if value not in choices:
        raise LogSettingError(f"{variable} is {value!r}. Set it to one of {', '.join(choices)}.")
    return value


class _Lines(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self.role = role

    def moment(self, record: logging.LogRecord) -> str:
        return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")

    def message(self, record: logging.LogRecord) -> str:
        return _RESPONSE_ID.sub("resp_(hidden)", record.getMessage())

    def fields(self, record: logging.LogRecord) -> dict[str, object]:
        extra = {name: value for name, value in vars(record).items() if name not in _NOT_FIELDS}
        current = request_id.get()
        return {"request_id": current, **extra} if current else extra


class _JsonLines(_Lines):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": self.moment(record),
            "level": record.levelname.lower(),
            "role": self.role,
            "logger": record.name,
            "message": self.message(record),
            **self.fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class _TextLines(_Lines):
    """Only a record's first line starts at the margin, so users' text cannot pass for a record."""

    def format(self, record: logging.LogRecord) -> str:
        words = [self.moment(record), record.levelname, f"{self.role}:", self.message(record)]
        words += (f"{name}={json.dumps(v, default=str)}" for name, v in self.fields(record).items())
        lines = " ".join(words).splitlines()
        if record.exc_info:
            lines += self.formatException(record.exc_info).splitlines()
        return "\n    ".join(lines)
