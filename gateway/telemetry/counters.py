"""What this process has served, as plain numbers for /metrics."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from bus.usage import UsageRecord

BUCKET_SECONDS = (0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)
MAX_ROUTES = 200  # aliases come and go, and a process may run for years
OTHER = ("(other)", "(other)")


@dataclass(slots=True)
class Timings:
    buckets: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_SECONDS) + 1))
    seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.buckets[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.seconds += seconds


@dataclass(slots=True)
class Traffic:
    """The counts of one alias at one destination."""

    requests: Counter[tuple[str, int]] = field(default_factory=Counter)  # by API and status
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    cost: int = 0
    saved: int = 0
    first_token: Timings = field(default_factory=Timings)
    queue: Timings = field(default_factory=Timings)
    duration: Timings = field(default_factory=Timings)


class Counters:
    def __init__(self) -> None:
        self.routes: dict[tuple[str, str], Traffic] = {}  # by alias and destination
        self.retries = 0
        self.overflows = 0
        self.pulls = 0
        self.split_prefills = 0

    def add(self, record: UsageRecord) -> None:
        route = record.model_alias, record.destination
        traffic = self.routes.get(route) or self._open(route)
        traffic.requests[record.api, record.status] += 1
        traffic.prompt_tokens += record.prompt_tokens or 0
        traffic.cached_tokens += record.cached_tokens or 0
        traffic.completion_tokens += record.completion_tokens or 0
        traffic.cost += record.cost or 0
        traffic.saved += record.saved
        if record.queue_ms:
            traffic.queue.add(record.queue_ms / 1000)
        if record.ttft_ms is not None:
            traffic.first_token.add(record.ttft_ms / 1000)
            traffic.duration.add(record.duration_ms / 1000)

    def add_refusal(self, api: str, status: int) -> None:
        """Counts a request that was refused before it had a usage record.

        `api` must be one of ours.
        """
        self._open(("", "")).requests[api, status] += 1

    def _open(self, route: tuple[str, str]) -> Traffic:
        if route not in self.routes and len(self.routes) >= MAX_ROUTES:
            route = OTHER
        return self.routes.setdefault(route, Traffic())
