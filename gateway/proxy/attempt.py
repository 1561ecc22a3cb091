"""One request at one endpoint: the call itself, and the books that are kept on it."""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable

from bus.cache import Answered, Chain, Dispatched
from bus.catalog import Rule
from gateway.errors import ApiError
from gateway.proxy.fixups import RequestFixups
from gateway.proxy.selection import Choice
from gateway.proxy.upstream_body import upstream_body
from gateway.request import ParsedRequest
from gateway.state import GatewayState
from gateway.upstream import Call, Unreachable, UpstreamError
from gateway.upstream.errors import refusal, status_of_event
from gateway.upstream.sse import ERROR_EVENT
from gateway.upstream.token_counts import TokenCounts

DETECTION_SECONDS = 1.0
FIRST_BYTE_SECONDS = 3600.0
SILENCE_SECONDS = 300.0
PREFILL_PER_REPLY_TOKEN = 8  # with more than this, a plain reply's time says little of its pace
_OPENING = re.compile(rb"(?:\xef\xbb\xbf)?\s*[\[{]")


class Attempt:
    """Counts as load on its endpoint from when it is made until `settle`."""

    def __init__(
        self,
        state: GatewayState,
        job: ParsedRequest,
        rule: Rule,
        chain: Chain,
        choice: Choice,
        on_stall: Callable[[], None],
    ) -> None:
        self.rule = rule
        self.endpoint = endpoint = choice.endpoint
        self.held_tokens = choice.held_tokens
        self.uncached_tokens = choice.uncached_tokens
        self.pull_from = choice.pull_from
        self.first_byte_at: float | None = None
        self.is_stream = False
        self.content_type = b""
        self._state = state
        self._job = job
        self.chain = chain
        self._on_stall: Callable[[], None] | None = on_stall
        self._call: Call | None = None
        self.aborted: str | None = None
        self._heard = False
        self.sent_at = self._heard_at = time.time()

        endpoint.running.add(self)
        state.in_flight.change(endpoint.url, 1, self.uncached_tokens)
        state.publish_event(
            Dispatched(
                request_id=job.request_id,
                gateway=state.name,
                endpoint=endpoint.url,
                chain=chain,
                at=self.sent_at,
                estimated_tokens=job.prompt.tokens,
                capacity_tokens=endpoint.capacity_tokens,
            )
        )

    async def begin(self) -> bytes:
        """A whole reply, or a stream's first bytes. Raises ApiError or UpstreamError."""
        endpoint = self.endpoint
        if not endpoint.probed.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(endpoint.probed.wait(), DETECTION_SECONDS)
        fixups = RequestFixups(self._job, self.rule, endpoint)
        while True:
            try:
                body = await self._send(fixups)
            except ApiError as error:
                if fixups.mend(error):
                    continue
                if error.status >= 500:  # its words may quote the prompt, so they reach no page
                    endpoint.health.failed(f"it answered {error.status}")
                raise
            except UpstreamError as error:
                self.blame(error)
                raise
            fixups.keep()
            self.first_byte_at = time.time()
            endpoint.health.succeeded(self.first_byte_at)
            self._state.in_flight.change(endpoint.url, 0, -self.uncached_tokens)
            self._state.has_news.set()
            self._state.counters.pulls += bool(self.pull_from)
            return body

    async def read(self) -> bytes:
        assert self._call
        chunk = await self._call.read()
        self._heard = self.endpoint.heard = True
        return chunk

    def abort(self, cause: str) -> None:
        self.aborted = cause
        if self._call:
            self._call.abort(cause)

    def blame(self, error: UpstreamError) -> None:
        if isinstance(error, Unreachable) and error.refused:
            self.endpoint.health.refused(time.time())
        elif not self.aborted:
            self.endpoint.health.failed(str(error))

    def look_after(self, now: float, endpoint_stalled: bool) -> None:
        if self._heard:
            self._heard, self._heard_at = False, now
        patience = SILENCE_SECONDS if self.first_byte_at else FIRST_BYTE_SECONDS
        if now - self._heard_at > patience:
            self.abort(f"nothing moved for {patience:.0f} s")
        elif endpoint_stalled and not self.first_byte_at and self._on_stall:
            self._on_stall()

    def settle(self, counts: TokenCounts | None = None) -> None:
        """Ends the attempt, once. `counts` are given for a reply that the engine completed."""
        endpoint, state, now = self.endpoint, self._state, time.time()
        if self._on_stall is None:
            return
        self._on_stall = None
        endpoint.running.remove(self)
        state.in_flight.change(endpoint.url, -1, 0 if self.first_byte_at else -self.uncached_tokens)
        if self._call and counts:
            self._call.release()
        elif self._call:
            self._call.abort("the request is over")
        if counts and self._job.prompt.hashes:
            endpoint.learn(counts, self._decode_seconds(counts, now))
        endpoint.owes_reply |= bool(self.aborted) and not self.first_byte_at
        state.publish_event(
            Answered(
                request_id=self._job.request_id,
                gateway=state.name,
                endpoint=endpoint.url,
                prompt_tokens=counts.prompt if counts else None,
                cached_tokens=counts.cached if counts else None,
                at=now,
                served=self.first_byte_at is not None,
            )
        )

    async def _send(self, fixups: RequestFixups) -> bytes:
        job, endpoint = self._job, self.endpoint
        if self.aborted:
            raise UpstreamError(self.aborted)
        request = upstream_body(
            job, self.chain, fixups.model, endpoint.dialect, fixups.omitted_fields, self.pull_from
        )
        call = endpoint.transport.call(f"/v1/{job.route}", request, job.request_id, job.trace)
        self._call = call
        del request
        await call.start()
        body = await self.read()
        status, self.content_type = call.status, call.content_type
        self.is_stream = status == 200 and (
            b"event-stream" in call.content_type or (job.stream and body.startswith(b"data:"))
        )
        if not self.is_stream:
            body = await call.read_rest(body)
            if status == 200 and not _looks_whole(body):
                raise UpstreamError("its reply is cut short, or is not JSON")
        elif not body:
            raise UpstreamError("it ended the stream before its first event")
        elif failure := ERROR_EVENT.match(body):
            call.abort("it failed")
            status, body = status_of_event(failure[1]), failure[1]
        if 200 <= status < 300:
            return body
        body = endpoint.redaction.of_error(body)
        raise refusal(status, body, call.retry_after, job.prompt.tokens, endpoint.window)

    def _decode_seconds(self, counts: TokenCounts, now: float) -> float | None:
        if self.is_stream and self.first_byte_at:
            return max(0.0, now - self.first_byte_at)
        if self.uncached_tokens <= PREFILL_PER_REPLY_TOKEN * (counts.completion or 0):
            return max(0.0, now - self.sent_at)
        return None


def _looks_whole(json: bytes) -> bool:
    """Without a stated length, an engine's death looks like its reply's end."""
    return bool(_OPENING.match(json)) and json[-64:].rstrip().endswith((b"}", b"]"))
