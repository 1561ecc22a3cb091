"""Sends the sample script through a gateway, and keeps its progress in Redis for pages to show."""

import asyncio
import secrets
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

import msgspec
from celery import current_app
from msgspec import Struct

from bus.catalog import DevKey
from bus.link import BusError, Link
from bus.topics import CONTROL_QUEUE, ExpiringValues
from fleet.clients.bus import on_bus, open_link
from fleet.playground.chat import Caller, Done, Failed, Text
from fleet.playground.script import SampleTurn, sample_script

TASK = "fleet.send_samples"
MAX_SECONDS = 90
REPLY_TOKENS = 12

_USER_AGENT = "ace-fleet-samples"
_LATEST = "latest"


class SampleProgress(Struct, kw_only=True):
    state: Literal["idle", "running", "done", "failed"] = "idle"
    detail: str = ""
    model: str = ""
    sent: int = 0
    total: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0


# The progress expires soon after the longest run, so a crashed run blocks only briefly.
_PROGRESS = ExpiringValues("ace:samples", SampleProgress, lifetime_seconds=MAX_SECONDS + 30)


def progress() -> SampleProgress:
    return on_bus(lambda link: link.get_value(_PROGRESS, _LATEST)) or SampleProgress()


def start(gateway_url: str, key: DevKey, model: str) -> SampleProgress:
    """Starts a run and returns its progress. If one is running, returns that one's progress."""
    current = progress()
    if current.state == "running":
        return current
    started = SampleProgress(state="running", model=model, total=len(_script()))
    on_bus(lambda link: link.set_value(_PROGRESS, _LATEST, started))
    arguments = [gateway_url, msgspec.to_builtins(key), model]
    current_app.send_task(TASK, arguments, queue=CONTROL_QUEUE, expires=30, retry=False)
    return started


async def send(gateway_url: str, key: DevKey, model: str) -> None:
    script = _script()
    run = SampleProgress(state="running", model=model, total=len(script))
    async with open_link() as link:
        try:
            async with asyncio.timeout(MAX_SECONDS):
                await _send_turns(script, Caller(gateway_url, key, _USER_AGENT), run, link)
        except TimeoutError:
            run.state = "done" if run.sent else "failed"
            run.detail = f"Stopped after {MAX_SECONDS} s."
        await _publish_progress(link, run)


async def _send_turns(
    script: list[SampleTurn], caller: Caller, run: SampleProgress, link: Link
) -> None:
    histories: list[list[dict[str, str]]] = []
    for turn in script:
        opening = [{"role": "system", "content": turn.system}]
        before = opening if turn.after is None else histories[turn.after]
        messages = [*before, {"role": "user", "content": turn.question}]
        request = {"model": run.model, "messages": messages, "max_tokens": REPLY_TOKENS}
        reply = ""
        async for event in caller.chat(request):
            match event:
                case Text(text, reasoning=False):
                    reply += text
                case Done():
                    run.prompt_tokens += event.prompt_tokens or 0
                    run.cached_tokens += event.cached_tokens or 0
                case Failed(message):
                    run.state, run.detail = "failed", message
        if run.state == "failed":
            return
        histories.append([*messages, {"role": "assistant", "content": reply}])
        run.sent += 1
        await _publish_progress(link, run)
    run.state = "done"


async def _publish_progress(link: Link, run: SampleProgress) -> None:
    with suppress(BusError):
        await link.set_value(_PROGRESS, _LATEST, run)


def _script() -> list[SampleTurn]:
    return sample_script(secrets.randbits(32), datetime.now(UTC))
