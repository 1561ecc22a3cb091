"""Streams one chat turn through a gateway, under a grant. No text is stored or logged."""

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import msgspec
from msgspec import Struct

from bus.catalog import DevKey
from bus.grant import Grants
from bus.sse import read_data
from fleet.clients.bus import fleet_secret
from fleet.clients.gateway import GATEWAY_URL_HINT
from gateway.upstream.token_counts import TokenCounts, reported_in

_TIMEOUT = aiohttp.ClientTimeout(total=600, sock_connect=5)
_MAX_ERROR_BYTES = 65_536


class Text(Struct, tag="text"):
    text: str
    reasoning: bool = False


class Done(Struct, tag="done"):
    request_id: str
    endpoint: str
    prompt_tokens: int | None
    cached_tokens: int | None
    completion_tokens: int | None
    ttft_ms: float | None


class Failed(Struct, tag="error"):
    message: str


Event = Text | Done | Failed


class _Delta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct):
    delta: _Delta | None = None


class _Error(Struct):
    message: str = "The engine failed."
    code: str | int | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    error: _Error | None = None


@dataclass(frozen=True)
class Caller:
    gateway_url: str
    key: DevKey
    user_agent: str
    comparison: bool = False  # the turns are copies, which no key's figures count

    async def chat(self, request: Mapping[str, object]) -> AsyncIterator[Event]:
        """Streams events, ending with Done or Failed. Closing it cancels the request."""
        url = f"{self.gateway_url}/v1/chat/completions"
        body = {**request, "stream": True, "stream_options": {"include_usage": True}}
        grant = Grants(fleet_secret()).issue(self.key, time.time(), comparison=self.comparison)
        headers = {"Authorization": f"Bearer {grant}", "User-Agent": self.user_agent}
        sent_at = time.monotonic()
        try:
            async with (
                aiohttp.ClientSession(timeout=_TIMEOUT, headers=headers) as session,
                session.post(url, json=body, allow_redirects=False) as reply,
            ):
                if reply.status != 200 or reply.content_type != "text/event-stream":
                    yield await self._refusal(reply)
                    return
                async for event in _events(reply, sent_at):
                    yield event
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.InvalidURL):
            yield Failed(f"No gateway answers at {self.gateway_url}. {GATEWAY_URL_HINT}")
        except (aiohttp.ClientError, TimeoutError):
            yield Failed("The gateway broke off before the reply's end.")

    async def _refusal(self, reply: aiohttp.ClientResponse) -> Failed:
        error = _parse(await reply.content.read(_MAX_ERROR_BYTES)).error
        if error is None or error.code == "unknown_route":
            return Failed(f"{self.gateway_url} is no gateway. {GATEWAY_URL_HINT}")
        return Failed(error.message)


async def _events(reply: aiohttp.ClientResponse, sent_at: float) -> AsyncIterator[Event]:
    counts, ttft_ms = TokenCounts(), None
    async for data in read_data(reply.content.iter_any()):
        chunk = _parse(data)
        if chunk.error:
            yield Failed(chunk.error.message)
            return
        reported = reported_in(data)
        if reported.usage:
            counts = reported.counts()
        delta = (chunk.choices[0].delta if chunk.choices else None) or _Delta()
        if text := delta.content or delta.reasoning or delta.reasoning_content:
            ttft_ms = ttft_ms or round((time.monotonic() - sent_at) * 1000, 1)
            yield Text(text, reasoning=not delta.content)
    request_id, endpoint = (reply.headers.get(h, "") for h in ("x-request-id", "x-ace-endpoint"))
    yield Done(request_id, endpoint, counts.prompt, counts.cached, counts.completion, ttft_ms)


def _parse(data: bytes) -> _Chunk:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):  # such as [DONE]
        return msgspec.json.decode(data, type=_Chunk)
    return _Chunk()
