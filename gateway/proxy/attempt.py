"""The send stage: one request at one endpoint, from the call to the end of the engine's reply."""

import asyncio
import contextlib
import re
import time

from gateway.dialects import Cloud
from gateway.endpoints.endpoint import Target
from gateway.endpoints.health import State
from gateway.errors import ApiError
from gateway.prompt.segments import BYTES_PER_TOKEN
from gateway.proxy.attachments import AttachmentFallback
from gateway.proxy.fixups import RequestFixups
from gateway.proxy.recorder import AttemptResult, Recorder
from gateway.proxy.router import Route
from gateway.proxy.upstream_body import upstream_body
from gateway.request import ParsedRequest
from gateway.upstream import Call, Unreachable, UpstreamError
from gateway.upstream.errors import (
    REFUSED_KEY,
    error_in,
    is_engines_fault,
    refusal,
    status_of_event,
)
from gateway.upstream.sse import EventReader
from gateway.upstream.token_counts import TokenCounts, reported_in, without_reuse

DETECTION_SECONDS = 1.0
FIRST_BYTE_SECONDS = 3600.0
SILENCE_SECONDS = 600.0  # in a stream, or at its endpoint before the stream's first byte
PREFILL_PER_REPLY_TOKEN = 8  # with more prefill, a plain reply's time says little of decode speed
MAX_HELD_BYTES = 64 << 10  # of a stream, until its first event shows whether it has failed
_FIRST_EVENT = re.compile(rb"data:([^\r\n]*+)[\r\n]")
_JSON_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*[\[{]")


class Attempt:
    """Counts as load on its endpoint from when it is made until `finish`."""

    def __init__(
        self, request: ParsedRequest, route: Route, recorder: Recorder, *, optional: bool = False
    ) -> None:
        """An `optional` attempt only saves time, so it ends once its endpoint is in doubt."""
        self.route = route
        self.endpoint = route.endpoint
        self.is_stream = request.stream
        self.prefill_tokens = route.uncached_tokens
        self.sent_at = time.time()
        self.first_byte_at: float | None = None
        self.content_type = b""
        self.stream: EventReader | None = None  # None: the reply came whole
        self.complete = False  # the engine's reply has come to its end
        self.aborted: str | None = None
        self.is_lost = False  # the engine is known not to be working on it
        self._request = request
        self._recorder = recorder
        self._optional = optional
        self._target = Target(request.model, request.api.route)
        self._call: Call | None = None
        self._unread = b""  # the whole reply, or a stream's first bytes
        self._counts = TokenCounts()
        self._reply_tokens = 0  # an estimate, for a whole reply that has no count
        self._has_read = False
        self._last_read_at = time.monotonic()
        self._result: AttemptResult | None = None
        self.endpoint.running.add(self)
        self.endpoint.attempts += 1
        recorder.attempt_started(request, route, self.sent_at)

    async def send(self) -> None:
        """Waits for the whole reply, or a stream's start. Raises ApiError or UpstreamError."""
        endpoint = self.endpoint
        if not endpoint.probed.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(endpoint.probed.wait(), DETECTION_SECONDS)
        fixups = RequestFixups(self._request, self.route)
        attachments = AttachmentFallback(self._request, endpoint, fixups.model)
        if attachments.is_text_only:
            await attachments.replace()
        while True:
            self._request = attachments.request
            try:
                self._unread = await self._call_engine(fixups)
            except ApiError as error:
                if fixups.apply(error) or await attachments.apply(error):
                    continue
                if error.code == REFUSED_KEY:
                    endpoint.health.key_refused()
                elif error.status == 429 and endpoint.is_cloud:
                    endpoint.rate_limited(error.retry_after or 0)
                elif is_engines_fault(error):
                    endpoint.health.failed()
                raise
            except UpstreamError as error:
                self.record_failure(error)
                raise
            fixups.remember()
            self.first_byte_at, self.prefill_tokens = time.time(), 0
            self._recorder.first_byte(self._request, self.route)
            return

    def whole_reply(self) -> bytes:
        body, self._unread = self.endpoint.redaction.of_reply(self._unread), b""
        reported = reported_in(body)
        self._counts, self.complete = reported.counts(), True
        self._reply_tokens = len(reported.fields.get("choices", b"")) // BYTES_PER_TOKEN
        self.finish()  # the endpoint may know that a missing count of cached tokens means 0
        return reported.with_cached(body, self._counts.cached)

    async def next_events(self) -> bytes:
        """The stream's next whole events, perhaps none. Raises UpstreamError."""
        assert self.stream
        chunk, self._unread = self._unread or await self._read(), b""
        events = self.stream.feed(chunk) if chunk else self.stream.flush()
        if b"data:" in events:  # an engine's own keep-alive is no progress
            self.endpoint.health.progressed()
        if self.stream.done or not chunk:
            if not self.stream.complete:
                raise UpstreamError("it ended the stream before the reply's end")
            self.complete = True
        return self.endpoint.redaction.of_reply(events)

    def abort(self, cause: str) -> None:
        self.aborted = cause
        if self._call:
            self._call.abort(cause)

    def record_failure(self, error: UpstreamError) -> None:
        health = self.endpoint.health
        if isinstance(error, Unreachable) and error.refused:
            health.refused(time.time())
        elif self.aborted:
            return
        elif self.first_byte_at:
            health.broke_stream(str(error))
        else:
            health.failed()

    def check_timeouts(self, now: float) -> None:
        """`now` is monotonic."""
        if self._has_read:
            self._has_read, self._last_read_at = False, now
        health, waited = self.endpoint.health, now - self._last_read_at
        silence = waited if self.first_byte_at else min(waited, health.silent_seconds)
        if self.aborted and self.first_byte_at:
            self.finish()  # its relay is blocked by a client that has stopped reading
        elif health.has_lost(waited) or (self._optional and health.state is not State.HEALTHY):
            self.is_lost = True
            self.abort(health.detail)
        elif self.is_stream and silence > SILENCE_SECONDS:
            self.abort(f"nothing moved for {SILENCE_SECONDS:.0f} s")
        elif waited > FIRST_BYTE_SECONDS:
            self.abort(f"nothing moved for {FIRST_BYTE_SECONDS:.0f} s")

    def finish(self) -> AttemptResult:
        """Ends the call and records the attempt. Later calls return the same result."""
        if self._result:
            return self._result
        endpoint, now = self.endpoint, time.time()
        counts, events = (
            (self.stream.counts, self.stream.events)
            if self.stream
            else (self._counts, self._reply_tokens)
        )
        if isinstance(endpoint.dialect, Cloud) and endpoint.dialect.counts_thinking_apart:
            counts.add_thinking()
        endpoint.running.remove(self)
        if self._call and self.complete:
            self._call.release()
        elif self._call:
            self._call.abort("the request is over")
        if self.complete:
            self._record_end(counts, now)
        elif self.aborted and not self.first_byte_at:
            endpoint.health.abandoned()
        self._result = AttemptResult(
            self.route, self.sent_at, self.first_byte_at, now, self.complete, counts, events
        )
        self._recorder.attempt_ended(self._request, self._result)
        return self._result

    def _record_end(self, counts: TokenCounts, now: float) -> None:
        endpoint = self.endpoint
        if self.stream and (error := self.stream.error):
            if is_engines_fault(refusal(*error, dialect=endpoint.dialect)):
                endpoint.health.broke_stream("the engine sent an error event")
            return
        endpoint.health.succeeded(streamed=self.stream is not None)
        endpoint.last_served = self._target
        if self._request.prompt.hashes:
            endpoint.learn(counts, self._decode_seconds(counts, now))

    async def _read(self) -> bytes:
        assert self._call
        chunk = await self._call.read()
        self._has_read = True
        return chunk

    async def _read_first_event(self, start: bytes) -> bytes:
        """An engine's own keep-alives do not begin its reply, so another may yet be tried."""
        while len(start) < MAX_HELD_BYTES and not _FIRST_EVENT.search(start):
            chunk = await self._read() if start else b""
            if not chunk:
                raise UpstreamError("it ended the stream before its first event")
            start += chunk
        return start

    async def _call_engine(self, fixups: RequestFixups) -> bytes:
        request, endpoint, head = self._request, self.endpoint, self._request.head
        arguments = request, self.route, fixups.model, fixups.omitted_fields
        if request.is_large:
            sent, hides_reuse = await asyncio.to_thread(upstream_body, *arguments)
        else:
            sent, hides_reuse = upstream_body(*arguments)
        if self.aborted:
            raise UpstreamError(self.aborted)
        self._target = endpoint.last_sent = Target(fixups.model, request.api.route)
        request_id, trace = ("", ()) if endpoint.is_cloud else (head.request_id, head.trace)
        call = self._call = endpoint.transport.call(
            f"{fixups.api_path}/{request.api.route}", sent, request_id, trace
        )
        del sent  # the call frees it once it is written
        await call.start()
        body = await self._read()
        status, self.content_type = call.status, call.content_type
        is_stream = status == 200 and (
            b"event-stream" in call.content_type or (request.stream and body.startswith(b"data:"))
        )
        if not is_stream:
            body = await call.read_rest(body)
            if status == 200 and not _looks_whole(body):
                raise UpstreamError("its reply is cut short, or is not JSON")
            if status == 200 and endpoint.is_cloud and error_in(body):
                status = status_of_event(body)  # OpenRouter sends its status before it knows
        else:
            body = await self._read_first_event(body)
            first = _FIRST_EVENT.search(body)
            if first and error_in(first[1]):
                call.abort("it failed")
                status, body = status_of_event(first[1]), first[1].strip()
            else:
                shows_usage = bool(request.stream_options.get("include_usage"))
                self.stream = EventReader(shows_usage, hides_reuse)
        if 200 <= status < 300:
            return without_reuse(body) if hides_reuse and not is_stream else body
        body = endpoint.redaction.of_error(body)
        raise refusal(status, body, call.retry_after, endpoint.dialect)

    def _decode_seconds(self, counts: TokenCounts, now: float) -> float | None:
        if self.stream and self.first_byte_at:
            return max(0.0, now - self.first_byte_at)
        if self.route.uncached_tokens <= PREFILL_PER_REPLY_TOKEN * (counts.completion or 0):
            return max(0.0, now - self.sent_at)
        return None


def _looks_whole(json: bytes) -> bool:
    """Without a content-length, an engine's death looks like the end of its reply."""
    return bool(_JSON_START.match(json)) and json[-64:].rstrip().endswith((b"}", b"]"))
