"""Puts a request that was written for an engine in the terms of a cloud."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from gateway.dialects import Cloud
from gateway.dialects.dialect import CHAT
from gateway.errors import BadRequest, Unsupported
from gateway.prompt.fields import Fields, raw, read

LIMITS = ("max_completion_tokens", "max_tokens")  # an engine obeys the first that is set

# What Google's docs give for a call that another model made, or whose signature was not kept.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def cloud_body(
    body: Fields, route: str, cloud: Cloud, allowed: Collection[str], omitted: Collection[str]
) -> Fields:
    """`allowed` are the destination's allowed fields, and `omitted` those that were refused."""
    kept = {name: body[name] for name in body if name in allowed or name not in cloud.drops}
    if route == CHAT:
        _adapt_chat(kept, cloud, allowed, omitted)
    return kept


def _adapt_chat(
    body: Fields, cloud: Cloud, allowed: Collection[str], omitted: Collection[str]
) -> None:
    if cloud.ignores_response_format and "response_format" not in allowed and _wants_json(body):
        cause = f"{cloud.title}'s OpenAI-compatible route would ignore `response_format`."
        raise Unsupported(f"{cause} Remove it, or use another model.", "response_format")
    limits = [body.pop(name) for name in LIMITS if name in body]
    limit = next((each for each in limits if each != raw(None)), None)
    limit_field = next((name for name in cloud.limit_fields if name not in omitted), None)
    if limit and limit_field:
        body[limit_field] = limit
    with suppress(BadRequest):  # the cloud judges messages of another shape
        _adapt_messages(body, cloud, cloud.drops.difference(allowed))


def _wants_json(body: Fields) -> bool:
    response_format: dict[str, object] = read(body, "response_format", dict[str, Any]) or {}
    return response_format.get("type", "text") != "text"


def _adapt_messages(body: Fields, cloud: Cloud, dropped: Collection[str]) -> None:
    text = bytes(body.get("messages", b""))
    signs = cloud.needs_thought_signatures and b'"tool_calls"' in text
    if not (signs or b'"reasoning_content"' in text or b'"extra_content"' in text):
        return
    messages: list[Fields] = read(body, "messages", list[Fields]) or []
    for message in messages:
        calls: list[Fields] = read(message, "tool_calls", list[Fields]) or []
        for part in (message, *calls):
            for name in part.keys() & dropped:
                del part[name]
        if calls and signs and not read(calls[0], "extra_content", Any):
            calls[0]["extra_content"] = raw(_NO_SIGNATURE)  # Gemini signs a turn's first call
        if calls:
            message["tool_calls"] = raw(calls)
    body["messages"] = raw(messages)
