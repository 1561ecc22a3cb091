"""What a gateway records of each request: counts and times, never text."""

from msgspec import Struct


class UsageRecord(Struct, frozen=True, kw_only=True):
    """May be delivered twice; `request_id` keeps it from being stored twice."""

    request_id: str
    at: float
    dev_key: int
    tenant: str
    api: str  # the path under /v1
    model: str  # as the client asked for it
    model_alias: str = ""  # the alias that matched
    destination: str = ""
    endpoint: str = ""
    status: int  # 499: the client hung up
    stream: bool = False
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    ttft_ms: float | None = None
    duration_ms: float = 0.0
    user_agent: str = ""
