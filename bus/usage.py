"""What a gateway records of each request: counts and times, never text."""

import math
from typing import Any

from msgspec import Struct, structs

NO_KEY = 0  # the `dev_key` of a request that the console sends for itself
HUNG_UP = 499  # the status of a request whose client left
HUNG_UP_CODE = "client_hung_up"
MAX_COST = 10**15  # of one request: a million, in the units of `bus.money`
_MAX_CHARACTERS = 300
_MAX_NUMBER = 2**40  # sums over millions of rows still fit 64 bits


class UsageRecord(Struct, frozen=True, kw_only=True):
    """One request's usage. It may be delivered twice; `request_id` deduplicates it."""

    request_id: str
    at: float
    dev_key: int
    tenant: str
    api: str  # the path under /v1
    model: str  # as the client asked for it
    model_alias: str = ""  # the alias that matched
    destination: str = ""
    endpoint: str = ""
    replica: str | None = None  # a hosted engine's name, which outlasts its URL
    status: int
    error_code: str | None = None  # why it was not served: our code, never the engine's words
    error_detail: str | None = None  # more of the cause, if it can be told with no prompt text
    stream: bool = False
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    queue_ms: float = 0.0  # held in the gateway's queue; `ttft_ms` includes it
    ttft_ms: float | None = None
    duration_ms: float = 0.0
    user_agent: str = ""
    end_user: str | None = None  # personal data, unless it is a hash: see `bus.end_users`
    client_request_id: str | None = None
    cost: int | None = None  # in the units of `bus.money`. None: its alias had no price
    saved: int = 0  # how much more it would have cost with nothing cached
    tenant_account: int = 0  # this and `gateway` say which `bus.spending.DayTotal` it adds to
    gateway: str = ""
    count: int = 1  # more, if it also stands for like refusals that have no record


def cleaned(record: UsageRecord) -> UsageRecord:
    """Clamps the values that clients and engines control to what msgpack and SQL accept."""
    fields = {name: _clean(value) for name, value in structs.asdict(record).items()}
    fields.update(cost=record.cost, saved=record.saved, tenant_account=record.tenant_account)
    return UsageRecord(**fields)


def _clean(value: Any) -> Any:
    match value:
        case str():
            return value[:_MAX_CHARACTERS].replace("\0", "").encode(errors="replace").decode()
        case float() if not math.isfinite(value):
            return value  # it says "unknown", which SQL spells NULL
        case int() | float() if not isinstance(value, bool):
            return min(max(value, 0), _MAX_NUMBER)
    return value
