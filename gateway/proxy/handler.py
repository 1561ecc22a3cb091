"""One request from its key to its usage record."""

import asyncio
import logging
import time

from bus.catalog import DevKey
from bus.grant import Grant
from bus.usage import HUNG_UP, UsageRecord
from gateway.apis import APIS, ClientApi
from gateway.asgi import JSON, Headers, Receive, Send, respond
from gateway.errors import ApiError, ClientGone, ContextLengthExceeded
from gateway.limits.uploads import QUICK_BODY_BYTES
from gateway.prompt.fields import parse
from gateway.proxy.attempt import Attempt
from gateway.proxy.failover import Failover
from gateway.proxy.miss_evidence import describe
from gateway.request import ParsedRequest, model_of
from gateway.routing.rules import RoutingTable
from gateway.state import GatewayState
from gateway.telemetry.request_log import log_request
from gateway.tracing import trace_of
from gateway.upstream import UpstreamError
from gateway.upstream.sse import EventReader
from gateway.upstream.token_counts import TokenCounts, reported_in

WATCH_AFTER_SECONDS = 0.05  # a request that is over sooner is spared the watcher's task
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)

log = logging.getLogger(__name__)


class RequestHandler:
    def __init__(
        self,
        state: GatewayState,
        key: DevKey,
        grant: Grant | None,
        path: str,
        request_id: str,
        headers: dict[bytes, bytes],
        receive: Receive,
        send: Send,
    ) -> None:
        self._state = state
        self._key = key
        self._grant = grant
        self._path = path
        self._request_id = request_id
        self._headers = headers
        self._receive = receive
        self._send = send
        self._trace = trace_of(headers)
        self._started_at = time.time()
        self._model = self._alias = ""
        self._job: ParsedRequest | None = None
        self._dispatch: Failover | None = None  # from admission on
        self._watcher: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._counts = TokenCounts()
        self._events = 0
        self._hung_up = self._closed = False

    async def run(self, routing_table: RoutingTable) -> None:
        api_type, uploads = APIS[self._path], self._state.uploads
        try:
            body = await uploads.read(self._receive, self._headers, self._key.id)
            if len(body) <= QUICK_BODY_BYTES:
                api, self._job = self._understand(body)
            else:
                api, self._job = await uploads.parse_aside(self._understand, body, self._key.id)
            del body
            await self._serve(api, self._job, routing_table)
        except ApiError as error:
            self._close(error.status, error)
            await refuse(self._send, api_type, error, self._reply_headers())
        except ClientGone:
            pass
        except Exception:
            log.exception("The gateway failed.", extra={"request_id": self._request_id})
            self._close(500)
            failure = ApiError(500, "internal_error", "The gateway failed. Its log says why.")
            await refuse(self._send, api_type, failure, self._reply_headers())
        finally:
            self._close(HUNG_UP)
            self._log_served()

    def _understand(self, body: bytes) -> tuple[ClientApi, ParsedRequest]:
        """It may run on another thread, so it changes nothing that requests share."""
        api_type = APIS[self._path]
        # Plain chat's messages go straight to `messages_of`, with no translator before it.
        fields = parse(body, checked_later="messages" if api_type is ClientApi else "")
        api = api_type(fields, self._request_id)
        self._model = model_of(api)
        return api, ParsedRequest(api, self._key, self._model, self._state.secret, self._trace)

    async def _serve(self, api: ClientApi, job: ParsedRequest, routing_table: RoutingTable) -> None:
        state = self._state
        if self._grant:
            job.obey(self._grant)
        rules = routing_table.rules(self._key, self._model)
        self._alias = rules[0].model_alias
        if (answer := api.answer_at_once(job.prompt.tokens)) is not None:
            self._close(200)
            await respond(self._send, 200, answer, self._reply_headers())
            return

        dispatch = Failover(state, job, rules)
        if self._key.max_concurrent:
            await state.in_flight.await_news(self._key)
        state.in_flight.admit(self._key, time.time())
        self._dispatch = dispatch
        self._watcher = asyncio.get_running_loop().call_later(WATCH_AFTER_SECONDS, self._watch)
        try:
            body = await dispatch.begin()
        except ContextLengthExceeded as overflow:
            if (events := api.overflow_events(overflow)) is None:
                raise
            self._close(overflow.status)
            await respond(self._send, 200, events, self._reply_headers(), b"text/event-stream")
            return
        assert dispatch.attempt
        if dispatch.attempt.is_stream:
            await self._relay_stream(api, job, dispatch.attempt, body)
        else:
            await self._relay_whole(api, dispatch.attempt, body)

    async def _relay_whole(self, api: ClientApi, attempt: Attempt, body: bytes) -> None:
        body = attempt.endpoint.redaction.of_reply(body)
        reported = reported_in(body)
        self._counts = reported.counts()
        attempt.settle(self._counts)
        body = api.reply(reported.with_cached(body, self._counts.cached))
        self._close(200)
        await respond(self._send, 200, body, self._reply_headers(), attempt.content_type or JSON)

    async def _relay_stream(
        self, api: ClientApi, job: ParsedRequest, attempt: Attempt, chunk: bytes
    ) -> None:
        send, redacted = self._send, attempt.endpoint.redaction.of_reply
        failure: ApiError | None = None
        headers = [*_STREAM_HEADERS, *self._reply_headers()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        reader = EventReader(shows_usage=bool(job.stream_options.get("include_usage")))
        try:
            while True:
                events = reader.feed(chunk) if chunk else reader.flush()
                events = api.events(redacted(events)) if events else b""
                if reader.done or not chunk:
                    break
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                chunk = await attempt.read()
            if not reader.complete:
                raise UpstreamError("it ended the stream before the reply's end")
            status, last = 502 if reader.failed else 200, events + api.finish()
            attempt.settle(reader.counts)
        except UpstreamError as error:
            attempt.blame(error)
            failure = ApiError(502, "engine_failed", f"The engine stopped mid-reply: {error}.")
            status, last = HUNG_UP if self._hung_up else 502, api.interrupt(failure)
        except ApiError as error:
            status, last = error.status, api.interrupt(error)
        finally:
            self._counts, self._events = reader.counts, reader.events
        self._close(status, failure)
        await send({"type": "http.response.body", "body": last})

    def _watch(self) -> None:
        self._watcher = asyncio.create_task(self._await_hang_up())

    async def _await_hang_up(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._hung_up = True
        if self._dispatch:
            self._dispatch.hang_up()

    def _reply_headers(self) -> Headers:
        headers = [(b"x-request-id", self._request_id.encode())]
        if self._dispatch and self._dispatch.attempt:
            headers.append((b"x-ace-endpoint", self._dispatch.attempt.endpoint.url.encode()))
        return headers

    def _close(self, status: int, error: ApiError | None = None) -> None:
        """Settles the books, once, before the last byte: the client's next request sees them."""
        if self._closed:
            return
        self._closed, now = True, time.time()
        attempt, counts = self._dispatch.attempt if self._dispatch else None, self._counts
        if counts.completion is None and status != 200:
            counts.completion = self._events or None  # about a token each
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None  # its traceback will lead back here, and keep the prompt alive
        if self._dispatch:
            self._dispatch.close()
            self._state.in_flight.dismiss(self._key, self._spent(attempt), now)
            self._state.has_news.set()
        first_byte_at = attempt.first_byte_at if attempt else None
        prompt_tokens = counts.prompt
        cut_short = status == HUNG_UP or (first_byte_at and status != 200)
        if prompt_tokens is None and cut_short and attempt and self._job:
            prompt_tokens = self._job.prompt.tokens  # an estimate: an engine's count comes last
        record = UsageRecord(
            request_id=self._request_id,
            at=self._started_at,
            dev_key=self._key.id,
            tenant=self._key.tenant,
            api=self._path,
            model=self._model,
            model_alias=self._alias,
            destination=attempt.rule.destination if attempt else "",
            endpoint=attempt.endpoint.url if attempt else "",
            status=status,
            stream=bool(self._job and self._job.stream),
            prompt_tokens=prompt_tokens,
            cached_tokens=counts.cached,
            completion_tokens=counts.completion,
            ttft_ms=(first_byte_at - self._started_at) * 1000 if first_byte_at else None,
            duration_ms=(now - self._started_at) * 1000,
            user_agent=self._headers.get(b"user-agent", b"")[:256].decode(errors="replace"),
        )
        log_request(record, self._trace, error)
        if not (self._grant and self._grant.pin):
            self._state.usage.add(record)
            self._state.counters.add(record)

    def _log_served(self) -> None:
        job, dispatch = self._job, self._dispatch
        attempt = dispatch.attempt if dispatch else None
        if job and dispatch and attempt and attempt.first_byte_at and job.prompt.hashes:
            served = describe(self._state, job, dispatch, attempt, self._counts)
            self._state.served.add(served, job, attempt.uncached_tokens)

    def _spent(self, attempt: Attempt | None) -> int:
        """Uncached input plus output; by our own estimate where the engine gave no counts."""
        counts = self._counts
        if counts.prompt is not None:
            return max(0, counts.prompt - (counts.cached or 0)) + (counts.completion or 0)
        if attempt and (attempt.first_byte_at or self._hung_up):
            return attempt.uncached_tokens + self._events
        return 0


async def refuse(send: Send, api: type[ClientApi], error: ApiError, headers: Headers) -> None:
    if error.retry_after:
        headers = [*headers, (b"retry-after", b"%d" % error.retry_after)]
    if error.status == 401:
        headers = [*headers, (b"www-authenticate", b"Bearer")]
    await respond(send, error.status, api.error(error), headers)
