"""OpenAI's Responses API, without its stored state."""

from gateway.apis.responses.reply import Responses

__all__ = ["Responses"]
