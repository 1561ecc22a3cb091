"""Prefills one pin on one endpoint, through a gateway and under a grant."""

import time
from dataclasses import dataclass

import aiohttp
import msgspec
from msgspec import Struct

from bus.engine import Hold
from bus.grant import Grants
from fleet.clients.bus import fleet_secret
from fleet.clients.gateway import GATEWAY_URL_HINT
from fleet.models import CopyState
from fleet.pins.targets import Target

_TIMEOUT = aiohttp.ClientTimeout(total=1800, sock_connect=5)  # a long prefill on a CPU
_REFUSALS = (400, 409, 413, 422)  # the prefix itself is refused, so a quick retry is useless
_DETAIL_LENGTH = 500


@dataclass(frozen=True)
class Outcome:
    state: CopyState
    tokens: int | None = None
    detail: str = ""


class _Usage(Struct):
    prompt_tokens: int | None = None


class _Error(Struct):
    message: str = ""


class _Reply(Struct):
    ace_pinned_tokens: int | None = None
    usage: _Usage | None = None
    error: _Error | None = None


async def warm_up(gateway_url: str, target: Target, hold: Hold, body: bytes) -> Outcome:
    grant = Grants(fleet_secret()).issue(
        target.key, time.time(), target.endpoint.url, hold, tenant=target.tenant
    )
    headers = {"Authorization": f"Bearer {grant}", "User-Agent": "ace-fleet-pins"}
    url = f"{gateway_url}/v1/chat/completions"
    try:
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT, headers=headers) as session,
            session.post(url, data=body, allow_redirects=False) as reply,
        ):
            return _outcome(reply.status, msgspec.json.decode(await reply.read(), type=_Reply))
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.InvalidURL):
        problem = f"No gateway answers at {gateway_url}. {GATEWAY_URL_HINT}"
    except (aiohttp.ClientError, TimeoutError):
        problem = "The gateway broke off before the reply's end."
    except (msgspec.DecodeError, UnicodeDecodeError):
        problem = f"The answer from {gateway_url} is no chat completion."
    return Outcome(CopyState.FAILED, detail=problem)


def _outcome(status: int, reply: _Reply) -> Outcome:
    if status != 200:
        state = CopyState.REFUSED if status in _REFUSALS else CopyState.FAILED
        return Outcome(state, detail=_explanation(status, reply.error or _Error()))
    if reply.ace_pinned_tokens is not None:
        return Outcome(CopyState.PINNED, _plausible(reply.ace_pinned_tokens))
    return Outcome(CopyState.WARM, _plausible(reply.usage.prompt_tokens if reply.usage else None))


def _explanation(status: int, error: _Error) -> str:
    printable = "".join(filter(str.isprintable, " ".join(error.message.split())[:_DETAIL_LENGTH]))
    return printable or f"It answered with status {status}."


def _plausible(tokens: int | None) -> int | None:
    return tokens if tokens is not None and 0 <= tokens < 2**40 else None
