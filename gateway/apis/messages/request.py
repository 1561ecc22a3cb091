"""Translates a Messages request to a chat request."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from gateway.apis.conversation import Json
from gateway.apis.messages.history import read_history
from gateway.apis.messages.tools import choose_tools, declared_tools
from gateway.apis.translated import Translation, reasoning_fields, unsupported
from gateway.prompt.fields import Fields, read

_UNSUPPORTED_FIELDS = {
    "mcp_servers": "Run the MCP client yourself, and list its tools in `tools`.",
    "compaction": "Ask the model for a summary in a message.",
}
# Fields that are not passed on: they are translated, or apply only to Anthropic's servers.
OWN_FIELDS = frozenset(
    {"messages", "system", "tools", "tool_choice", "thinking", "stop_sequences", "max_tokens"}
    | {"output_config", "output_format", "stream_options", "metadata", "cache_control", "betas"}
    | {"anthropic_beta", "anthropic_version", "container", "context_management", "diagnostics"}
    | {"inference_geo", "service_tier", "speed", "thread", "billing_policy", "resumption"}
    | {"fallbacks", "fallback_credit_token", "server_timeout_minutes"}
    | _UNSUPPORTED_FIELDS.keys()
)


class _Typed(Struct):
    type: str


class _Format(Struct):
    schema: Json


class _Output(Struct):
    effort: str | None = None
    format: _Format | None = None


_COUNT = Annotated[int, Meta(ge=1)]


def to_chat(fields: Fields) -> Translation:
    for name, advice in _UNSUPPORTED_FIELDS.items():
        if read(fields, name, Any):
            raise unsupported(name, advice)
    if read(fields, "thread", _Typed) == _Typed("continue"):
        raise unsupported("thread", "Send the whole conversation in `messages`.")
    tool_set = declared_tools(fields)
    conversation = read_history(fields, tool_set)
    choose_tools(fields, tool_set)
    messages = conversation.messages("messages")
    output = read(fields, "output_config", _Output) or _Output()
    chat: Json = {
        "messages": messages,
        "max_tokens": read(fields, "max_tokens", _COUNT),
        "stop": read(fields, "stop_sequences", list[str]) or None,
        **reasoning_fields(thinks(fields), output.effort),
    }
    if shape := output.format or read(fields, "output_format", _Format):
        schema = {"name": "output", "schema": shape.schema}
        chat["response_format"] = {"type": "json_schema", "json_schema": schema}
    if messages[-1]["role"] == "assistant" and messages[-1]["content"]:
        chat |= {"continue_final_message": True, "add_generation_prompt": False}
    return Translation(chat, tool_set, conversation.asks_about_image)


def thinks(fields: Fields) -> bool | None:
    thinking = read(fields, "thinking", _Typed)
    return thinking.type != "disabled" if thinking else None
