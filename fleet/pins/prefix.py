"""A pin's text: checked as a gateway would check it, and stored only encrypted."""

import hmac
import json
from typing import Any

import msgspec

from fleet.clients.bus import fleet_secret
from gateway.dialects.dialect import CHAT
from gateway.errors import BadRequest
from gateway.prompt.fields import Fields, parse
from gateway.prompt.segments import segment


def encoded(messages: list[Any], tools: list[Any]) -> str:
    """Validates a prefix and encodes it as JSON, keeping key order. Raises BadRequest."""
    fields: Fields = {}
    for name, value in {"messages": messages, **({"tools": tools} if tools else {})}.items():
        try:
            fields |= parse(json.dumps({name: value}).encode())
        except RecursionError:
            raise BadRequest("It is nested too deeply.", name) from None
        except BadRequest as error:
            raise BadRequest(error.message, name) from None
    segment("", CHAT, fields)
    return msgspec.json.encode(fields).decode()


def fingerprint(prefix: str) -> str:
    return hmac.digest(fleet_secret().derive("pins"), prefix.encode(), "sha256").hex()


def request_body(encrypted_prefix: str, model_alias: str) -> bytes:
    fields = msgspec.json.decode(fleet_secret().decrypt(encrypted_prefix), type=Fields)
    return msgspec.json.encode({"model": model_alias, **fields})
