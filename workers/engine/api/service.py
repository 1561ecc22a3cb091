"""Answer one call, whichever transport carried it."""

import asyncio
import hmac
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass

from bus.engine import Head
from workers.engine.api import replies
from workers.engine.api.choice import Delta, generate
from workers.engine.api.preprocessor import PreparedRequest, Preprocessor
from workers.engine.api.protocol import ChatRequest, CompletionRequest
from workers.engine.api.replies import ReplyWriter
from workers.engine.engine import Engine
from workers.engine.errors import RequestError, StartupError
from workers.engine.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_JSON = "application/json"
_EVENTS = "text/event-stream"
_TEXT = "text/plain; version=0.0.4"
_BYTES = "application/octet-stream"
_METRICS = "/metrics"
_PREFIX = "/ace/prefix"
_REQUESTS: dict[str, type[ChatRequest | CompletionRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
}


@dataclass(frozen=True, slots=True)
class Reply:
    head: Head
    body: bytes
    rest: AsyncIterator[bytes] | None = None  # in a stream, what follows the first token


class Service:
    def __init__(self, engine: Engine, vocabulary: Vocabulary, model: str, token: str) -> None:
        self._engine = engine
        self._preprocessor = Preprocessor(vocabulary, engine.vocab_size, engine.max_model_len)
        self._model = model
        self._authorization = f"Bearer {token}"
        self._open_calls = 0
        self._draining = False

    @asynccontextmanager
    async def answer(
        self, path: str, authorization: str, read_body: Callable[[], Awaitable[bytes]]
    ) -> AsyncIterator[Reply]:
        """Leaving the block, or being cancelled on the way in, aborts the request."""
        self._open_calls += 1
        try:
            async with AsyncExitStack() as cleanup:
                try:
                    reply = await self._route(path.rstrip("/"), authorization, read_body, cleanup)
                except Exception as error:
                    failure = _request_error(error)
                    reply = Reply(Head(failure.status, _JSON), replies.error_body(failure))
                yield reply
        finally:
            self._open_calls -= 1

    async def warm_up(self) -> None:
        """Runs one request, so that no user pays for first-use initialization."""

        async def greeting() -> bytes:
            return b'{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}'

        async with self.answer("/v1/chat/completions", self._authorization, greeting) as reply:
            if reply.head.status >= 500:
                raise StartupError("The model failed on its first request; try --dtype float32.")

    async def drain(self, seconds: float) -> None:
        """Refuse new calls, and give the open ones this long to finish."""
        self._draining = True
        deadline = time.monotonic() + seconds
        while self._open_calls and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        self._engine.fail_all("The engine stopped before this reply was finished; send it again.")

    async def _route(
        self,
        path: str,
        authorization: str,
        read_body: Callable[[], Awaitable[bytes]],
        cleanup: AsyncExitStack,
    ) -> Reply:
        # Peers pull from a stopping engine, and gateways watch its last replies make progress.
        if self._draining and path not in (_PREFIX, _METRICS):
            raise RequestError("This engine is stopping; use another.", status=503)
        if path == "/health":
            return Reply(Head(200, _JSON), b'{"status":"ok"}')
        if not hmac.compare_digest(
            authorization.encode(errors="replace"), self._authorization.encode()
        ):
            message = "This engine answers only its fleet's gateway; send the request there."
            raise RequestError(message, status=401, code="invalid_api_key")
        if path == "/v1/models":
            listing = replies.models_body(self._model, self._engine.max_model_len)
            return Reply(Head(200, _JSON), listing)
        if path == _METRICS:
            return Reply(Head(200, _TEXT), replies.metrics_body(self._engine.num_steps))
        if path == _PREFIX:
            return Reply(Head(200, _BYTES), await self._engine.cache.export(await read_body()))
        if path not in _REQUESTS:
            message = "An ACE engine serves /v1/chat/completions, /v1/completions and /v1/models."
            raise RequestError(message, status=404, code="not_found")
        body = await read_body()
        prepared = await self._preprocessor.prepare(
            _REQUESTS[path], body, alone=self._open_calls == 1
        )
        return await self._complete(prepared, cleanup)

    async def _complete(self, prepared: PreparedRequest, cleanup: AsyncExitStack) -> Reply:
        deltas = await cleanup.enter_async_context(
            aclosing(generate(self._engine, prepared.choices))
        )
        first, extras = await anext(deltas), {}
        directive = prepared.request.directive
        if directive and directive.pin:
            extras["ace_pinned_tokens"] = self._engine.cache.pinned_tokens(directive.pin.name)
        writer = ReplyWriter(prepared, self._model, self._preprocessor.compiler.token_bytes, extras)
        if prepared.request.stream:
            return Reply(
                Head(200, _EVENTS), b"".join(map(writer.events, first)), _events(deltas, writer)
            )
        rest = [delta async for each in deltas for delta in each]
        return Reply(Head(200, _JSON), writer.whole([*first, *rest]))


async def _events(deltas: AsyncIterator[list[Delta]], writer: ReplyWriter) -> AsyncIterator[bytes]:
    try:
        async for each in deltas:
            if events := b"".join(map(writer.events, each)):
                yield events
    except Exception as error:
        yield replies.event(replies.error_body(_request_error(error)))


def _request_error(error: Exception) -> RequestError:
    """Turns any exception into the error that this one request is answered with."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, RecursionError):
        return RequestError("The body's JSON nests too deep; flatten it.")
    log.error("A call failed", exc_info=error)
    return RequestError("The engine failed on this request; its log has the cause.", status=500)
