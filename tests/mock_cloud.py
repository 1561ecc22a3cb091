"""A strict stand-in for each cloud on localhost, written from its docs and its SDK's types.

It refuses an unknown field, header, path or credential, and words its errors as the cloud does.
"""

import asyncio
import json
from dataclasses import dataclass, field
from typing import NamedTuple

from aiohttp import web
from openai.types.chat import ChatCompletionAssistantMessageParam
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from benchmarks.rig.process import free_port

KEY = "sk-a-key-for-the-cloud-0123456789"
_OPENAI = {*CompletionCreateParamsBase.__annotations__, "stream"}
_MESSAGE = {*ChatCompletionAssistantMessageParam.__annotations__, "tool_call_id"}
_HTTP = {"host", "user-agent", "accept-encoding", "content-type", "content-length"}
_BEARER = {"authorization": f"Bearer {KEY}"}


class Provider(NamedTuple):
    base_path: str
    card: dict | None  # an entry of its list of models; None: it has no list
    fields: set
    credentials: dict = _BEARER
    query: str = ""


PROVIDERS = {
    "openai-cloud": Provider(
        "/v1", {"id": "gpt-5", "owned_by": "system"}, _OPENAI - {"max_tokens"}
    ),
    "azure": Provider(
        "/openai/deployments/big", None, _OPENAI, {"api-key": KEY}, "api-version=2025-04-01-preview"
    ),
    "gemini": Provider(
        "/v1beta/openai",
        {"id": "models/gemini-3-pro", "owned_by": "google"},
        _OPENAI - {"store", "metadata", "seed", "frequency_penalty", "safety_identifier"},
    ),
    "anthropic": Provider(
        "/v1", {"id": "claude", "type": "model", "display_name": "Claude"}, _OPENAI | {"thinking"}
    ),
    "openrouter": Provider(
        "/api/v1",
        {"id": "a/b", "canonical_slug": "a/b", "pricing": {}},
        _OPENAI | {"top_k", "provider", "models"},
    ),
    "cloud": Provider("/inference/text", None, _OPENAI),
}


class Call(NamedTuple):
    method: str
    path: str
    query: str
    headers: dict
    body: dict
    status: int


@dataclass(eq=False)
class MockCloud:
    name: str
    port: int = field(default_factory=free_port)
    known_headers: tuple = ()
    answers: list = field(default_factory=list)  # responses for the next valid chat requests
    calls: list = field(default_factory=list)
    resume: asyncio.Event | None = None  # if set, replies wait for it
    waiting: int = 0

    @property
    def provider(self):
        return PROVIDERS[self.name]

    @property
    def url(self):
        query = f"?{self.provider.query}" if self.provider.query else ""
        return f"http://127.0.0.1:{self.port}{self.provider.base_path}{query}"

    @property
    def posts(self):
        return [call for call in self.calls if call.method == "POST"]

    async def __aenter__(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        return self

    async def __aexit__(self, *error):
        await self._runner.cleanup()

    def error(self, status, message, headers=None, **more):
        body = {"error": {"code": status, "message": message, **more}}
        body = [body] if self.name == "gemini" else body
        return web.json_response(body, status=status, headers=headers)

    async def _handle(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        body = await request.json() if request.method == "POST" else {}
        response = await self._respond(request, headers, body)
        query = request.rel_url.raw_query_string
        self.calls.append(Call(request.method, request.path, query, headers, body, response.status))
        return response

    async def _respond(self, request, headers, body):
        provider = self.provider
        route = request.path.removeprefix(provider.base_path)
        exists = route == "/chat/completions" or (route == "/models" and provider.card)
        if route == request.path or not exists or provider.query not in request.query_string:
            return self.error(404, "Resource not found")
        if not provider.credentials.items() <= headers.items():
            if self.name == "gemini":
                return self.error(400, "API key not valid. Please pass a valid API key.")
            return self.error(401, "Incorrect API key provided.")
        if route == "/models":
            return web.json_response({"data": [provider.card]})
        if unknown := headers.keys() - _HTTP - {*provider.credentials, *self.known_headers}:
            return self.error(400, f"Headers that no client sends: {unknown}")
        if fault := self._fault(body):
            return self.error(400, fault)
        if self.resume:
            self.waiting += 1
            await self.resume.wait()
        return self.answers.pop(0) if self.answers else self._reply(body)

    def _fault(self, body):
        unknown = body.keys() - self.provider.fields
        unknown |= {name for message in body["messages"] for name in message.keys() - _MESSAGE}
        if unknown and self.name == "gemini":
            return (
                f'Invalid JSON payload received. Unknown name "{min(unknown)}": Cannot find field.'
            )
        if unknown:
            return f"Unrecognized request argument supplied: {', '.join(sorted(unknown))}"
        for message in body["messages"]:
            is_signed = ["extra_content" in call for call in message.get("tool_calls", ())]
            if is_signed and is_signed[0] != (self.name == "gemini"):
                return "Function call is missing a thought_signature, or has another cloud's."
        return None

    def _reply(self, body):
        thinking = 30 if self.name == "gemini" else 0
        usage = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 12 + thinking}
        message = {"role": "assistant", "content": "From the cloud."}
        if not body.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            return web.json_response({"choices": [choice], "usage": usage})
        events = [{"choices": [{"index": 0, "delta": message, "finish_reason": "stop"}]}]
        if self.name == "azure":
            events.insert(0, {"choices": [], "prompt_filter_results": [{"prompt_index": 0}]})
        if body.get("stream_options", {}).get("include_usage"):
            events.append({"choices": [], "usage": usage})
        return stream_of(*events, comment=self.name == "openrouter")


def stream_of(*events, comment=False, done=True):
    text = ": OPENROUTER PROCESSING\n\n" if comment else ""
    text += "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    return web.Response(text=text + "data: [DONE]\n\n" * done, content_type="text/event-stream")
