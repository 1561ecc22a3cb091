"""Anthropic's Messages API."""

from gateway.apis.messages.reply import CountTokens, Messages

__all__ = ["CountTokens", "Messages"]
