"""OpenAI's Responses API."""

from gateway.apis.responses.reply import InputTokens, Responses

__all__ = ["InputTokens", "Responses"]
