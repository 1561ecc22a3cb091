"""Send one turn as a streamed chat completion, and time it."""

import re
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp
import msgspec

from bus.sse import DONE, read_data
from replay.workload import Turn

_TOO_LONG = re.compile(r"context.(length|size|window)|maximum model length|too long", re.IGNORECASE)
_FLAG_BY_FATAL_STATUS = {401: "--key", 403: "--key", 404: "--url and --model", 405: "--url"}


class TargetError(Exception):
    """No request can succeed, so the replay stops."""


@dataclass(frozen=True, slots=True)
class Target:
    url: str  # with or without a scheme, /v1 or /chat/completions
    key: str = ""
    model: str = "default"
    max_tokens: int = 16
    timeout: float = 600.0  # for each request
    extra: Mapping[str, Any] = field(default_factory=dict)  # more fields for each body

    @property
    def root(self) -> str:
        url = self.url.strip().rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        return url if "://" in url else f"http://{url}"


@dataclass(slots=True)
class Result:
    """One reply. Times are in seconds. A count that the server did not report is None."""

    turn: Turn
    began: float
    first_token: float | None = None
    seconds: float = 0.0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    error: str | None = None

    @property
    def too_long(self) -> bool:
        return bool(self.error and _TOO_LONG.search(self.error))


class _Delta(msgspec.Struct):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def has_output(self) -> bool:
        return bool(self.finish_reason or (self.delta and any(msgspec.structs.astuple(self.delta))))


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class Client:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._url = f"{target.root}/v1/chat/completions"
        self._reached = False

    async def __aenter__(self) -> Self:
        key = self._target.key.strip()
        if not (key.isascii() and key.isprintable()):
            raise TargetError("--key holds a character that no key has; copy it again.")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"User-Agent": "ace-fleet-bench", "Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=aiohttp.ClientTimeout(self._target.timeout, sock_connect=10),
        )
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._session.close()

    async def send(self, turn: Turn) -> Result:
        body = self._body(turn)
        result = Result(turn, began=time.perf_counter())
        try:
            async with self._session.post(self._url, data=body, allow_redirects=False) as reply:
                await self._read(reply, result)
        except TimeoutError:
            result.error = f"no whole reply within {self._target.timeout:g} s"
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ValueError) as error:
            if not self._reached:
                raise TargetError(f"{self._url} cannot be reached: {error}. Check --url.") from None
            result.error = str(error) or type(error).__name__
        result.seconds = time.perf_counter() - result.began
        return result

    def _body(self, turn: Turn) -> bytes:
        target, tools = self._target, turn.conversation.tools
        return msgspec.json.encode(
            {
                "model": target.model,
                "messages": turn.messages,
                **({"tools": tools} if tools else {}),
                "max_tokens": target.max_tokens,
                "temperature": 0,
                "stream": True,
                "stream_options": {"include_usage": True},
                **target.extra,
            }
        )

    async def _read(self, reply: aiohttp.ClientResponse, result: Result) -> None:
        self._reached = True
        if reply.status != 200:
            result.error = f"{reply.status}: {_message(await reply.content.read(4096))}"
            if flag := _FLAG_BY_FATAL_STATUS.get(reply.status):
                raise TargetError(f"{self._url} answered {result.error} Check {flag}.")
            return
        finished = False
        async for event in _events(reply):
            if event.error:
                result.error = _message(msgspec.json.encode({"error": event.error}))
                return
            for choice in event.choices or ():
                finished |= bool(choice.finish_reason)
                if result.first_token is None and choice.has_output:
                    result.first_token = time.perf_counter() - result.began
            if usage := event.usage:
                result.prompt_tokens = usage.prompt_tokens
                result.completion_tokens = usage.completion_tokens
                result.cached_tokens = (usage.prompt_tokens_details or _Details()).cached_tokens
        if not finished:
            result.error = "the reply was not a stream, or it ended before its finish_reason"


async def _events(reply: aiohttp.ClientResponse) -> AsyncIterator[_Event]:
    async for data in read_data(reply.content.iter_any()):
        if data.strip() not in (b"", DONE):
            yield msgspec.json.decode(data, type=_Event)


def _message(body: bytes) -> str:
    """The words of an error, on one line that is safe to print."""
    try:
        error = msgspec.json.decode(body)["error"]
        text = str(error["message"] if isinstance(error, dict) else error)
    except (msgspec.DecodeError, KeyError, TypeError):
        text = body.decode(errors="replace")
    return "".join(filter(str.isprintable, " ".join(text.split())))[:300]
