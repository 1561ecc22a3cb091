"""An OpenAI-shaped engine on a real socket, with a simulated prefix cache and switchable faults.

    async with MockEngine() as engine: ...        # on the running loop
    with MockEngine().in_thread() as engine: ...  # for tests without one

A token is four characters. Every attribute of the dataclass may be changed while it runs.
"""

import asyncio
import contextlib
import json
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field

from aiohttp import web

from benchmarks.rig.process import free_port
from bus.engine import DIRECTIVE_FIELD

BLOCK_TOKENS = 16
CHARACTERS_PER_TOKEN = 4


class PrefixCache:
    """Whole blocks, evicted in LRU order, a prompt's last block first."""

    def __init__(self):
        self.blocks = OrderedDict()

    def serve(self, salt, text, capacity_tokens):
        """Stores the text, and returns how many of its tokens were there already."""
        size = BLOCK_TOKENS * CHARACTERS_PER_TOKEN
        chain = [hash(salt)]
        for start in range(0, len(text) - size + 1, size):
            chain.append(hash((chain[-1], text[start : start + size])))
        found = sum(block in self.blocks for block in chain[1:])
        for block in reversed(chain[1:]):
            self.blocks[block] = None
            self.blocks.move_to_end(block)
        while len(self.blocks) * BLOCK_TOKENS > capacity_tokens:
            self.blocks.popitem(last=False)
        return found * BLOCK_TOKENS


def render(body):
    """The prompt, as a chat template would lay it out."""
    if "messages" not in body:
        return str(body.get("prompt", ""))
    lines = [json.dumps(body["tools"])] if body.get("tools") else []
    for message in body["messages"]:
        content = message.get("content") or ""
        if isinstance(content, list):
            content = "".join(part.get("text") or json.dumps(part) for part in content)
        calls = json.dumps(message["tool_calls"]) if message.get("tool_calls") else ""
        lines.append(f"<{message['role']}>{content}{calls}")
    return "\n".join(lines)


@dataclass
class Received:
    path: str
    headers: dict  # names in lower case
    raw: bytes
    body: dict
    prompt_tokens: int = 0
    cached_tokens: int = 0


@dataclass(eq=False)
class MockEngine:
    owned_by: str = "vllm"
    model: str = "mock-model"
    max_model_len: int = 10_000_000
    capacity_tokens: int = 1_000_000
    reports_cached: bool = True
    reply: str = "Hello from the mock engine."  # one token a word
    prefill_seconds: float = 0.0  # for each uncached token
    token_seconds: float = 0.0  # for each token of the reply
    host: str = "127.0.0.1"
    port: int = field(default_factory=free_port)

    # "hang": never answers a POST. "drop": closes before the first byte.
    # "die": closes after the first event. "stall": stops after the first event, until `resume`.
    fault: str | None = None
    refusal: tuple[int, dict] | None = None  # the status and body of every answer to a POST
    headers: dict = field(default_factory=dict)  # sent with a refusal
    script: list[bytes] | None = None  # the exact chunks of every stream
    verbatim: bytes | None = None  # the body of a 200 for every POST, which is then not parsed
    respond: object = None  # a function from a body to a (status, JSON) answer, or to None
    pages: dict = field(default_factory=dict)  # more GET routes: path -> (status, text)

    requests: list[Received] = field(default_factory=list)  # POSTs only
    active: int = 0
    cancelled: int = 0  # requests whose caller hung up
    cache: PrefixCache = field(default_factory=PrefixCache)

    @property
    def url(self):
        return f"http://{self.host}:{self.port}"

    async def start(self):
        """Starts with an empty cache, on the same port as before."""
        self.cache = PrefixCache()
        self.resume = asyncio.Event()
        app = web.Application(client_max_size=64 << 20)
        app.router.add_get("/{path:.*}", self._get)
        app.router.add_post("/v1/{path:.*}", self._post)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port, backlog=4096).start()

    async def stop(self):
        await self._runner.cleanup()

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *error):
        await self.stop()

    @contextlib.contextmanager
    def in_thread(self):
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        asyncio.run_coroutine_threadsafe(self.start(), loop).result()
        try:
            yield self
        finally:
            asyncio.run_coroutine_threadsafe(self.stop(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    async def _get(self, request):
        if request.path in self.pages:
            status, text = self.pages[request.path]
            return web.Response(status=status, text=text)
        if request.path == "/v1/models":
            card = {"id": self.model, "object": "model", "owned_by": self.owned_by}
            card["max_model_len"] = self.max_model_len
            return web.json_response({"object": "list", "data": [card]})
        return web.Response(status=200 if request.path == "/health" else 404)

    async def _post(self, request):
        raw = await request.read()
        if self.verbatim is not None:
            return web.Response(body=self.verbatim)
        headers = {name.lower(): value for name, value in request.headers.items()}
        received = Received(request.path, headers, raw, json.loads(raw))
        self.requests.append(received)
        self.active += 1
        try:
            return await self._answer(request, received)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        finally:
            self.active -= 1

    async def _answer(self, request, received):
        body = received.body
        if self.fault == "hang":
            await self.resume.wait()
        if self.fault == "drop":
            request.transport.abort()
            return web.Response()
        if fixed := self.refusal or (self.respond and self.respond(body)) or self._other(received):
            return web.json_response(fixed[1], status=fixed[0], headers=self.headers)
        usage = self._prefill(received)
        await asyncio.sleep(
            self.prefill_seconds * (received.prompt_tokens - received.cached_tokens)
        )
        if body.get("stream"):
            return await self._stream(request, body, usage)
        await asyncio.sleep(self.token_seconds * usage["completion_tokens"])
        message = {"role": "assistant", "content": self.reply}
        text = {"message": message} if "messages" in body else {"text": self.reply}
        choice = {"index": 0, **text, "finish_reason": "stop"}
        return web.json_response(_completion(body, "", [choice], usage=usage))

    def _other(self, received):
        """Answers that generate nothing."""
        usage = {"prompt_tokens": 3, "total_tokens": 3}
        if received.path == "/v1/embeddings":
            vector = {"object": "embedding", "index": 0, "embedding": [0.5, 0.25]}
            return 200, {"object": "list", "model": self.model, "data": [vector], "usage": usage}
        if received.path == "/v1/rerank":
            return 200, {"results": [{"index": 0, "relevance_score": 0.9}], "usage": usage}
        tokens = len(render(received.body)) // CHARACTERS_PER_TOKEN + 1
        if tokens > self.max_model_len:
            message = (
                f"This model's maximum context length is {self.max_model_len} tokens. "
                f"However, your request has {tokens} input tokens."
            )
            return 400, {"error": {"message": message, "type": "BadRequestError", "code": 400}}
        return None

    def _prefill(self, received):
        text = render(received.body)
        prompt = received.prompt_tokens = len(text) // CHARACTERS_PER_TOKEN + 1
        directive = received.body.get(DIRECTIVE_FIELD) if self.owned_by == "ace" else None
        salt = directive["namespace"] if directive else received.body.get("cache_salt")
        received.cached_tokens = self.cache.serve(salt, text, self.capacity_tokens)
        reply = len(self.reply.split(" "))
        usage = {"prompt_tokens": prompt, "completion_tokens": reply}
        usage["total_tokens"] = prompt + reply
        if self.reports_cached:
            usage["prompt_tokens_details"] = {"cached_tokens": received.cached_tokens}
        return usage

    async def _stream(self, request, body, usage):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            for number, chunk in enumerate(self.script or self._events(body, usage)):
                if number == 1 and self.fault == "die":
                    request.transport.close()
                    break
                if number == 1 and self.fault == "stall":
                    await self.resume.wait()
                await response.write(chunk)
                await asyncio.sleep(self.token_seconds)
        return response

    def _events(self, body, usage):
        def event(choices, **more):
            return f"data: {json.dumps(_completion(body, '.chunk', choices, **more))}\n\n".encode()

        def choice(delta, finish_reason=None):
            text = {"delta": delta} if "messages" in body else {"text": delta.get("content", "")}
            return [{"index": 0, **text, "finish_reason": finish_reason}]

        first, *words = self.reply.split(" ")
        yield event(choice({"role": "assistant", "content": first}))
        yield from (event(choice({"content": f" {word}"})) for word in words)
        yield event(choice({}, "stop"))
        if (body.get("stream_options") or {}).get("include_usage"):
            yield event([], usage=usage)
        yield b"data: [DONE]\n\n"


def _completion(body, suffix, choices, **more):
    kind = f"chat.completion{suffix}" if "messages" in body else "text_completion"
    head = {"id": "mock-1", "object": kind, "created": int(time.time()), "model": body.get("model")}
    return {**head, "choices": choices, **more}
