"""Watches one endpoint: what it is, whether it is there, and whether it still generates."""

import asyncio
import time
from collections.abc import Callable

from bus.cache import Restarted
from gateway.dialects import DIALECTS, detect
from gateway.endpoints.endpoint import Endpoint
from gateway.endpoints.health import HUNG, State
from gateway.upstream import Unreachable, UpstreamError
from gateway.upstream.server_info import read_listing, read_metrics

UP_INTERVAL = 1.0
DOWN_INTERVAL = 0.25
CHECK_SECONDS = 3.0
MISSES_TO_FAIL = 2
LISTING_INTERVAL = 30.0
METRICS_INTERVAL = 5.0
PAGE_BYTES = 8 << 20

# Silence for PATIENCE, with a request waiting, is a suspicion. Each false one doubles the wait.
PATIENCE_SECONDS = 4.0
MAX_PATIENCE_SECONDS = 60.0
TOKEN_SECONDS = 5.0  # for the one-token probe, and more behind queued prefill
SLOW_PREFILL_TOKENS_PER_SECOND = 200
MAX_TOKEN_SECONDS = 30.0
MAX_RETRY_SECONDS = 4.0
# How long requests wait on an engine that was found hung. While one from before the finding is
# still there, the engine may only be busy with that one.
HUNG_SECONDS = 20.0
MAYBE_BUSY_SECONDS = 240.0

_MODELS = "/v1/models"
_NO_SUCH_PAGE = (404, 405, 501)


class Prober:
    def __init__(
        self,
        endpoint: Endpoint,
        queued_tokens: Callable[[], int],
        on_restart: Callable[[Restarted], None],
    ) -> None:
        self._endpoint = endpoint
        self._health = endpoint.health
        self._queued_tokens = queued_tokens
        self._on_restart = on_restart
        self._lacks_health_page = False
        self._misses = 0
        self._next_listing = self._next_metrics = self._next_token = 0.0
        self._started: float | None = None
        self._metrics_read_at = 0.0
        self._silent_since: float | None = None
        self._hung_since: float | None = None
        self._patience = PATIENCE_SECONDS
        self._retry_seconds = DOWN_INTERVAL

    async def run(self) -> None:
        while True:
            await self._check()
            self._endpoint.probed.set()
            self._look_after_requests(time.time())
            self._endpoint.transport.close_idle()
            await asyncio.sleep(UP_INTERVAL if self._health.up else DOWN_INTERVAL)

    def _look_after_requests(self, now: float) -> None:
        for request in list(self._endpoint.running):
            request.check_timeouts(now, not self._health.up)
        self._give_up_if_hung(now)

    def _give_up_if_hung(self, now: float) -> None:
        if self._health.state is not State.STALLED:
            self._hung_since = None
            return
        since = self._hung_since = self._hung_since or now
        running, patience = list(self._endpoint.running), HUNG_SECONDS
        if any(request.sent_at < since for request in running):
            prefill_seconds = self._queued_tokens() / SLOW_PREFILL_TOKENS_PER_SECOND
            patience = max(MAYBE_BUSY_SECONDS, prefill_seconds)
        for request in running:
            if now - max(since, request.sent_at) > patience:
                request.abort(HUNG)

    async def _check(self) -> None:
        try:
            await self._describe()
            await self._check_health()
            self._misses = 0
            if self._health.state is State.UNREACHABLE:
                self._health.succeeded(time.time())
            if self._health.refused_at is not None:
                self._on_restart(Restarted(endpoint=self._endpoint.url, at=self._health.refused_at))
                self._health.refused_at = None
            await self._read_metrics()
        except UpstreamError as error:
            self._missed(error)
        else:
            if self._suspected(time.time()):
                await self._ask_for_token()

    def _missed(self, error: UpstreamError) -> None:
        self._misses += 1
        self._next_listing = self._next_metrics = 0.0  # another engine may come up in its place
        if isinstance(error, Unreachable) and error.refused:
            self._health.refused(time.time())
        elif self._misses >= MISSES_TO_FAIL or not self._endpoint.probed.is_set():
            self._health.down(State.UNREACHABLE, f"its health check failed: {error}")

    async def _describe(self) -> None:
        if time.time() < self._next_listing:
            return
        endpoint = self._endpoint
        try:
            status, body = await self._fetch(_MODELS)
        except Unreachable:
            raise
        except UpstreamError:
            status, body = 0, b""  # the health check has the last word
        endpoint.refuses_key = status in (401, 403)
        if status == 200:
            owners, endpoint.models = read_listing(body)
            endpoint.dialect = DIALECTS.get(endpoint.address.engine) or detect(owners)
        if status < 500 or status in _NO_SUCH_PAGE:
            self._next_listing = time.time() + LISTING_INTERVAL
        endpoint.probed.set()

    async def _check_health(self) -> None:
        path = _MODELS if self._lacks_health_page else self._endpoint.dialect.health_path
        status, _ = await self._fetch(path)
        if status in _NO_SUCH_PAGE:
            self._lacks_health_page = True
        elif status >= 500:
            raise UpstreamError(f"{path} answered {status}")

    async def _read_metrics(self) -> None:
        endpoint, now = self._endpoint, time.time()
        if not endpoint.dialect.has_metrics or now < self._next_metrics:
            return
        self._next_metrics = now + METRICS_INTERVAL
        metrics = read_metrics((await self._fetch("/metrics"))[1])
        endpoint.capacity_tokens = endpoint.address.capacity_tokens or metrics.capacity_tokens
        if self._started and metrics.started and metrics.started != self._started:
            at = min(max(metrics.started, self._metrics_read_at), now)  # its clock may be off
            self._on_restart(Restarted(endpoint=endpoint.url, at=at))
        self._started, self._metrics_read_at = metrics.started or self._started, now

    def _suspected(self, now: float) -> bool:
        endpoint = self._endpoint
        if not self._health.up:
            return now >= self._next_token
        self._patience = max(PATIENCE_SECONDS, self._patience * 0.99)
        if endpoint.heard or not (endpoint.running or endpoint.owes_reply):
            endpoint.heard = endpoint.owes_reply = False
            self._silent_since = None
        elif self._silent_since is None:
            self._silent_since = now
        return self._silent_since is not None and now - self._silent_since >= self._patience

    async def _ask_for_token(self) -> None:
        """Any answer but a 5xx clears it: a server for embeddings will refuse to chat."""
        endpoint, health = self._endpoint, self._health
        request = {
            "model": next(iter(endpoint.models), "default"),
            "messages": [{"role": "user", "content": "ping"}],
            "max_tokens": 1,
        }
        prefill_seconds = self._queued_tokens() / SLOW_PREFILL_TOKENS_PER_SECOND
        seconds = min(TOKEN_SECONDS + prefill_seconds * health.up, MAX_TOKEN_SECONDS)
        endpoint.heard = False
        try:
            status, _ = await self._fetch("/v1/chat/completions", request, seconds)
        except UpstreamError:
            status = None
        if endpoint.heard or (status and (status < 500 or status in _NO_SUCH_PAGE)):
            if health.up:
                self._patience = min(2 * self._patience, MAX_PATIENCE_SECONDS)
            health.succeeded(time.time())
            endpoint.heard, self._retry_seconds = True, DOWN_INTERVAL
            return
        if health.up:
            health.down(State.STALLED, HUNG)
        self._retry_seconds = min(2 * self._retry_seconds, MAX_RETRY_SECONDS)
        self._next_token = time.time() + self._retry_seconds

    async def _fetch(
        self, path: str, request: object = None, seconds: float = CHECK_SECONDS
    ) -> tuple[int, bytes]:
        return await self._endpoint.transport.fetch(
            path, request, seconds=seconds, limit=PAGE_BYTES
        )
