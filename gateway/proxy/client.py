"""The client's side of a request: writes the reply, keeps a stream alive, and notices a hang-up."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from msgspec import Struct

from gateway.apis import ClientApi
from gateway.asgi import JSON, Headers, Receive, Send, respond
from gateway.errors import ApiError

WATCH_AFTER_SECONDS = 0.05  # a request that ends sooner needs no task to watch for a hang-up
KEEP_ALIVE_SECONDS = 15.0
EVENT_STREAM = b"text/event-stream; charset=utf-8"
_STREAM_HEADERS = (
    (b"content-type", EVENT_STREAM),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


class Outcome(Struct, frozen=True):
    """How a request ended: the status to record, and the bytes that the client is still to get."""

    status: int
    body: bytes = b""
    content_type: bytes = JSON
    error: ApiError | None = None


def refusal(api: type[ClientApi], error: ApiError) -> Outcome:
    return Outcome(error.status, api.error(error), JSON, _without_traceback(error))


def error_events(api: ClientApi, error: ApiError) -> Outcome:
    return Outcome(error.status, api.interrupt(error), EVENT_STREAM, _without_traceback(error))


def _without_traceback(error: ApiError) -> ApiError:
    """A traceback would keep the request's frames, and so its prompt."""
    error.__context__ = None
    return error.with_traceback(None)


class Client:
    def __init__(self, receive: Receive, send: Send, request_id: str) -> None:
        self.receive = receive
        self.request_id = request_id
        self.endpoint = ""  # the URL to name in the reply's headers
        self.limit_headers: Callable[[], Headers] = list
        self.hung_up = False
        self.streaming = False  # the status 200 has been sent, so an error must be an event
        self._send = send
        self._written_at = 0.0
        self._watcher: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def watch(self, on_hang_up: Callable[[], None], keep_alive: Callable[[], bytes] | None) -> None:
        """Call it once the body is read, and `stop_watching` at the request's end.

        `keep_alive` gives the events for a stream that has been silent. A plain reply has none.
        """

        def start() -> None:
            self._watcher = asyncio.create_task(self._watch(on_hang_up, keep_alive))

        self._written_at = time.monotonic()
        self._watcher = asyncio.get_running_loop().call_later(WATCH_AFTER_SECONDS, start)

    def stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None  # a cancelled task's traceback refers back to this object

    async def start_stream(self) -> None:
        if self.streaming:
            return
        self.streaming = True
        headers = [*_STREAM_HEADERS, *self._headers()]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, events: bytes) -> None:
        self._written_at = time.monotonic()
        await self._send({"type": "http.response.body", "body": events, "more_body": True})

    async def finish(self, outcome: Outcome) -> None:
        if self.streaming:
            await self._send({"type": "http.response.body", "body": outcome.body})
            return
        # A stream reports its errors as events, under the status 200.
        status = 200 if outcome.content_type == EVENT_STREAM else outcome.status
        headers = self._headers(outcome.error)
        await respond(self._send, status, outcome.body, headers, outcome.content_type)

    def _headers(self, error: ApiError | None = None) -> Headers:
        request_id = self.request_id.encode()
        headers = [(b"x-request-id", request_id), (b"request-id", request_id)]  # Anthropic's name
        if self.endpoint:
            headers.append((b"x-ace-endpoint", self.endpoint.encode()))
        headers += self.limit_headers()
        if error and not error.should_retry:
            headers.append((b"x-should-retry", b"false"))
        if error and error.retry_after:
            headers.append((b"retry-after", b"%d" % error.retry_after))
        if error and error.status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        return headers

    async def _watch(
        self, on_hang_up: Callable[[], None], keep_alive: Callable[[], bytes] | None
    ) -> None:
        while not self.hung_up:
            due_in = self._written_at + KEEP_ALIVE_SECONDS - time.monotonic()
            if keep_alive and due_in <= 0:
                events = keep_alive()
                await self.start_stream()
                await self.write(events)
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(due_in if keep_alive else None):
                    self.hung_up = (await self.receive())["type"] == "http.disconnect"
        on_hang_up()
