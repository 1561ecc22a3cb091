"""Translates a Responses request to a chat request."""

from itertools import takewhile
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from gateway.apis.conversation import Json
from gateway.apis.responses.history import read_history
from gateway.apis.responses.stored import RESOLVED_ID, check_references
from gateway.apis.responses.tools import choose_tools, declared_tools
from gateway.apis.translated import Translation, reasoning_fields, unsupported
from gateway.errors import BadRequest
from gateway.prompt.fields import Fields, raw, read
from gateway.prompt.messages import MAX_MESSAGES

_UNSUPPORTED_FIELDS = {
    "conversation": "Use `previous_response_id`, or send the whole conversation in `input`.",
    "prompt": "Send the prompt's text in `instructions`.",
    "background": "Wait for the reply, or stream it.",
    "moderation": "Check the input and the reply yourself.",
}
# Fields that are not passed on: they are translated, or apply only to OpenAI's servers.
OWN_FIELDS = frozenset(
    {"input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens"}
    | {"reasoning", "text", "stream_options", "store", "include", "metadata", "client_metadata"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "context_management"}
    | {"max_tool_calls", "safety_identifier", "service_tier", "top_logprobs", "truncation", "user"}
    | {"previous_response_id", RESOLVED_ID, "access_programs", "storage_routing", "personality"}
    | _UNSUPPORTED_FIELDS.keys()
)


class _Reasoning(Struct):
    effort: str | None = None
    summary: str | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "output"
    schema: Json | None = None
    strict: bool | None = None


class _Text(Struct):
    format: _Format | None = None


_INPUT = str | Annotated[list[dict[str, Any]], Meta(max_length=MAX_MESSAGES)]
_COUNT = Annotated[int, Meta(ge=1)]
_TOP_LOGPROBS = Annotated[int, Meta(ge=0, le=20)]


def to_chat(fields: Fields) -> Translation:
    """Raises RefersToStore unless `input` holds the whole history."""
    given: str | list[Json] = read(fields, "input", _INPUT) or []
    items: list[Json] = [{"role": "user", "content": given}] if isinstance(given, str) else given
    _check_supported(fields, items)
    check_references(fields, items)
    opening = list(takewhile(lambda item: item.get("type") == "additional_tools", items))
    declared = [
        each for item in opening if isinstance(item.get("tools"), list) for each in item["tools"]
    ]
    tool_set = declared_tools(fields, declared)
    instructions = read(fields, "instructions", str) or ""
    conversation = read_history(instructions, items[len(opening) :], tool_set)
    choose_tools(fields, tool_set)
    messages = conversation.messages("input")
    if not (items and messages):
        raise BadRequest("`input` is required: a text, or a list of at least one message.", "input")
    settings = fields | _updated_settings(items)
    effort = (read(settings, "reasoning", _Reasoning) or _Reasoning()).effort
    chat = {
        "messages": messages,
        "max_tokens": read(fields, "max_output_tokens", _COUNT),
        "response_format": _response_format(settings),
        **_logprob_fields(fields),
        **reasoning_fields(False if effort == "none" else None, effort),
    }
    return Translation(chat, tool_set, conversation.asks_about_image)


def wants_summary(fields: Fields) -> bool:
    return (read(fields, "reasoning", _Reasoning) or _Reasoning()).summary not in (None, "none")


def _check_supported(fields: Fields, items: list[Json]) -> None:
    for name, advice in _UNSUPPORTED_FIELDS.items():
        if read(fields, name, Any):
            raise unsupported(name, advice)
    if items and items[-1].get("type") == "compaction_trigger":
        raise unsupported("compaction_trigger", "Ask the model for a summary in a message.")
    included: list[str] = read(fields, "include", list[str]) or []
    if any(name.startswith("web_search_call") for name in included):
        raise unsupported("web_search", "Offer a function that searches, and remove `include`.")


def _updated_settings(items: list[Json]) -> Fields:
    """A `configuration_update` item overrides the request's own settings."""
    return {
        name: raw(item[name])
        for item in items
        if item.get("type") == "configuration_update"
        for name in ("reasoning", "text")
        if item.get(name)
    }


def _logprob_fields(fields: Fields) -> Json:
    top = read(fields, "top_logprobs", _TOP_LOGPROBS)
    if top or "message.output_text.logprobs" in (read(fields, "include", list[str]) or ()):
        return {"logprobs": True, "top_logprobs": top}
    return {}


def _response_format(fields: Fields) -> Json | None:
    match (read(fields, "text", _Text) or _Text()).format:
        case _Format(type="json_schema") as shape:
            schema = {"name": shape.name, "schema": shape.schema, "strict": bool(shape.strict)}
            return {"type": "json_schema", "json_schema": schema}
        case _Format(type="json_object"):
            return {"type": "json_object"}
    return None
