"""Counts the prompt tokens that each tenant sent to each endpoint, and those that it reused.

The counts come from the gateways' replies, as usage does, so both leave out the same requests.
"""

from collections.abc import Iterable

from msgspec import Struct

from bus.cache import Answered, IndexEvent, MarksReport

MAX_ENDPOINTS = 1_024


class Tokens(Struct, frozen=True, gc=False):
    prompt_tokens: int = 0
    cached_tokens: int = 0

    def plus(self, prompt_tokens: int, cached_tokens: int) -> "Tokens":
        return Tokens(self.prompt_tokens + prompt_tokens, self.cached_tokens + cached_tokens)


class EndpointCounts(Struct):
    """One endpoint's counts. Those of an ACE engine begin anew when it restarts."""

    boot_id: str = ""
    since: float | None = None  # when the first of them came
    total: Tokens = Tokens()
    tenants: dict[str, Tokens] = {}


class HitCounts(Struct):
    endpoints: dict[str, EndpointCounts] = {}
    counted_until: float = 0.0  # after control's restart, the index replays what is counted already

    def apply(self, events: Iterable[IndexEvent]) -> set[str]:
        """Returns the URLs whose counts may have changed."""
        changed = set()
        for event in events:
            if not isinstance(event, Answered | MarksReport) or event.at <= self.counted_until:
                continue
            self.counted_until = 0.0  # the replay is over, and the clock may yet be set back
            if isinstance(event, Answered):
                self._count(event)
            elif self.of(event.endpoint).boot_id != event.boot_id:
                self._start(event.endpoint, event.boot_id)
            changed.add(event.endpoint)
        return changed

    def of(self, url: str) -> EndpointCounts:
        return self.endpoints.get(url) or EndpointCounts()

    def _start(self, url: str, boot_id: str) -> EndpointCounts:
        self.endpoints.pop(url, None)
        if len(self.endpoints) >= MAX_ENDPOINTS:
            del self.endpoints[next(iter(self.endpoints))]
        return self.endpoints.setdefault(url, EndpointCounts(boot_id))

    def _count(self, reply: Answered) -> None:
        if not (reply.counted_for and reply.prompt_tokens) or reply.cached_tokens is None:
            return
        counts = self.endpoints.get(reply.endpoint) or self._start(reply.endpoint, "")
        added = reply.prompt_tokens, min(reply.cached_tokens, reply.prompt_tokens)
        tenant = reply.counted_for
        counts.since = counts.since or reply.at
        counts.total = counts.total.plus(*added)
        counts.tenants[tenant] = counts.tenants.get(tenant, Tokens()).plus(*added)
