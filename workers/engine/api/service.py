"""Answer one call, whichever transport carried it."""

import asyncio
import hmac
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass

from bus.engine import Head
from workers.engine.api import replies
from workers.engine.api.replies import Delta, ReplyWriter
from workers.engine.api.requests import ChatRequest, CompletionRequest, parse
from workers.engine.cache.scope import Scope
from workers.engine.engine import Engine
from workers.engine.errors import RequestError, StartupError
from workers.engine.sampling import Sampler
from workers.engine.scheduling.sequence import Sequence
from workers.engine.text.detokenizer import Detokenizer
from workers.engine.text.prompts import PromptBuilder
from workers.engine.text.vocabulary import Vocabulary

_JSON = "application/json"
_EVENTS = "text/event-stream"


@dataclass(frozen=True, slots=True)
class Reply:
    head: Head
    body: bytes
    rest: AsyncIterator[bytes] | None = None  # in a stream, what follows the first token


class Service:
    def __init__(self, engine: Engine, vocabulary: Vocabulary, model: str, token: str) -> None:
        self._engine = engine
        self._vocabulary = vocabulary
        self._prompts = PromptBuilder(vocabulary, engine.vocab_size, engine.max_model_len)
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
                except RequestError as error:
                    reply = Reply(Head(error.status, _JSON), replies.error_body(error))
                yield reply
        finally:
            self._open_calls -= 1

    async def warm_up(self) -> None:
        """Pay for every first use, from template to sampler, before a user has to."""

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
        if self._draining:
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
        if path not in ("/v1/chat/completions", "/v1/completions"):
            message = "An ACE engine serves /v1/chat/completions, /v1/completions and /v1/models."
            raise RequestError(message, status=404, code="not_found")

        # On a thread, so that a long prompt does not hold up the streams of others.
        request, sequence = await asyncio.to_thread(self._prepare, path, await read_body())
        deltas = await cleanup.enter_async_context(aclosing(self._generate(request, sequence)))
        writer = ReplyWriter(request, self._model)
        if request.stream:
            first = writer.events(await anext(deltas))
            return Reply(Head(200, _EVENTS), first, _events(deltas, writer))
        every = [delta async for delta in deltas]
        return Reply(Head(200, _JSON), writer.whole("".join(d.text for d in every), every[-1]))

    def _prepare(self, path: str, body: bytes) -> tuple[ChatRequest | CompletionRequest, Sequence]:
        request: ChatRequest | CompletionRequest
        if path == "/v1/completions":
            request = parse(body, CompletionRequest)
            prompt = self._prompts.completion(request.prompt, request.directive)
        else:
            request = parse(body, ChatRequest)
            messages, variables = request.template_messages(), request.template_variables()
            prompt = self._prompts.chat(messages, variables, request.directive)
        room = self._engine.max_model_len - len(prompt.tokens)
        return request, Sequence(
            prompt.tokens,
            max_tokens=min(room, request.max_completion_tokens or request.max_tokens or room),
            end_tokens=frozenset() if request.ignore_eos else self._vocabulary.end_tokens,
            sampler=Sampler(request.sampling(self._vocabulary.generation_defaults)),
            scope=Scope.of(request.directive, prompt.mark_depths),
        )

    async def _generate(
        self, request: ChatRequest | CompletionRequest, sequence: Sequence
    ) -> AsyncGenerator[Delta]:
        continues = isinstance(request, CompletionRequest) or request.continue_final_message
        after = int(sequence.tokens[-1]) if continues else None
        detokenizer = Detokenizer(self._vocabulary.tokenizer, request.stop_strings(), after)
        count, reason = 0, None
        with self._engine.submit(sequence) as next_output:
            while reason is None:
                token, reason = await next_output()
                count += 1
                text = "" if reason == "stop" else detokenizer.add(token)
                if reason:
                    text += detokenizer.finish()
                if detokenizer.stopped:
                    reason = "stop"
                counts = sequence.prompt_tokens, sequence.cached_tokens, count
                yield Delta(text, reason, *counts, detokenizer.stopped)


async def _events(deltas: AsyncIterator[Delta], writer: ReplyWriter) -> AsyncIterator[bytes]:
    try:
        async for delta in deltas:
            if events := writer.events(delta):
                yield events
    except RequestError as error:
        yield replies.event(replies.error_body(error))
