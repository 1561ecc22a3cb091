"""A request's rate limits, in the reply headers that OpenAI's and Anthropic's clients read."""

import time

from gateway.asgi import Headers
from gateway.limits.rate_limits import Allowance

_KINDS = ("requests", "tokens")
_PARTS = ("limit", "remaining", "reset")
_OPENAI = {kind: [f"x-ratelimit-{part}-{kind}".encode() for part in _PARTS] for kind in _KINDS}
_ANTHROPIC = {
    kind: [f"anthropic-ratelimit-{kind}-{part}".encode() for part in _PARTS] for kind in _KINDS
}

NAMES = [name for names in (*_OPENAI.values(), *_ANTHROPIC.values()) for name in names]


def openai_headers(allowances: dict[str, Allowance]) -> Headers:
    """A reset is a duration."""
    headers: list[tuple[bytes, bytes]] = []
    for kind, each in allowances.items():
        headers += _named(_OPENAI[kind], each, b"%ds" % each.reset_seconds)
    return headers


def anthropic_headers(allowances: dict[str, Allowance], now: float) -> Headers:
    """A reset is a time, in RFC 3339."""
    headers: list[tuple[bytes, bytes]] = []
    for kind, each in allowances.items():
        reset = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now + each.reset_seconds))
        headers += _named(_ANTHROPIC[kind], each, reset.encode())
    return headers


def _named(names: list[bytes], allowance: Allowance, reset: bytes) -> Headers:
    limit, remaining = b"%d" % allowance.limit, b"%d" % allowance.remaining
    return (names[0], limit), (names[1], remaining), (names[2], reset)
