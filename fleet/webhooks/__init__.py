"""Webhooks: noticing an event once, wording it for a chat service, and delivering it."""
