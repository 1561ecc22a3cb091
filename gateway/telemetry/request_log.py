"""One log line for each request that ends: ids, counts and times, never text."""

import logging

from msgspec import structs

from bus.usage import UsageRecord
from gateway.errors import ApiError
from gateway.tracing import Trace, trace_id

_LEFT_OUT: tuple[str, ...] = ("at", "count", "model", "user_agent", "end_user", "error_detail")
_LEFT_OUT += ("cost", "saved", "tenant_account", "gateway")

log = logging.getLogger(__name__)


def log_request(record: UsageRecord, trace: Trace, error: ApiError | None) -> None:
    level = logging.WARNING if record.status >= 500 else logging.INFO
    if not log.isEnabledFor(level):
        return
    fields = {
        name: round(value, 1) if isinstance(value, float) else value
        for name, value in structs.asdict(record).items()
        if value not in (None, "") and name not in _LEFT_OUT
    }
    if trace:
        fields["trace_id"] = trace_id(trace)
    if error:
        fields["error"] = error.message if error.status >= 500 and error.safe_detail else error.code
    log.log(level, "Answered %d.", record.status, extra=fields)
