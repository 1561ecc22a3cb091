"""Sends a request with media URLs only to destinations that may fetch them."""

import asyncio
import re
from collections.abc import Collection
from itertools import compress

from bus.catalog import Rule
from bus.secret import Secret
from gateway.dialects.dialect import CHAT
from gateway.errors import BadRequest
from gateway.prompt.repairs import without_tool_media
from gateway.request import ParsedRequest, parse_request
from gateway.upstream.ssrf import forbidden_as, is_public

MAX_URLS = 1_000
MAX_HOSTS = 32

# What a destination's `media_urls` allows, and what a URL needs, on one scale.
_NONE, _PUBLIC, _ANY, _NEVER = range(4)
_LEVELS = {"none": _NONE, "public": _PUBLIC, "any": _ANY}
_CAUSES = {
    _NONE: "This model's engine fetches no media, since its destination's media_urls is `none`",
    _PUBLIC: "This model's engine fetches media only from public https addresses",
    _ANY: "Media cannot come from a local path, a link-local address or a malformed URL",
}
# Stricter than a URL parser: parsers disagree on the host of a URL with `@`, `%` or a backslash.
_WEB_URL = re.compile(
    r"(https?)://([a-z0-9._-]{1,253}|\[[0-9a-f:.]{2,45}\])(?::\d{1,5})?(?:[/?#]|\Z)",
    re.IGNORECASE | re.ASCII,
)


async def with_allowed_media(
    request: ParsedRequest, rules: list[Rule], secret: Secret
) -> tuple[ParsedRequest, list[Rule]]:
    """The request, and the rules that allow its media. Raises BadRequest if none does."""
    table, api = request.head.routing_table, request.api
    levels = {rule.id: _LEVELS[table.destination(rule.destination).media_urls] for rule in rules}
    allowed = max(levels.values())
    needs = await _needs(request.prompt.media_references, _PUBLIC in levels.values())
    refused = {reference for reference, level in needs.items() if level > allowed}
    if refused and api.route == CHAT:
        # A tool's result comes again with every turn, so a refusal would end the session.
        keep_last = api.needs_attachment()
        api.fields = await asyncio.to_thread(without_tool_media, api.fields, refused, keep_last)
        request = await asyncio.to_thread(parse_request, request.head, api, request.model, secret)
    needed = max((needs[each] for each in request.prompt.media_references), default=_NONE)
    if needed > allowed:
        raise BadRequest(f"{_CAUSES[allowed]}. Send the file's content as a `data:` URL.")
    return request, [rule for rule in rules if levels[rule.id] >= needed]


async def _needs(references: Collection[str], look_up: bool) -> dict[str, int]:
    """The level that each needs. Without `look_up`, no host counts as public."""
    if len(references) > MAX_URLS:
        raise BadRequest(f"The request has over {MAX_URLS:,} media URLs. Send fewer.")
    urls = {reference: _WEB_URL.match(reference) for reference in references}
    secure = list({url[2] for url in urls.values() if url and url[1].lower() == "https"})
    public: set[str] = set()
    if look_up:
        if len(secure) > MAX_HOSTS:
            raise BadRequest(f"The request has media on over {MAX_HOSTS} hosts. Use `data:` URLs.")
        public.update(compress(secure, await asyncio.gather(*map(is_public, secure))))
    return {reference: _need(url, public) for reference, url in urls.items()}


def _need(url: re.Match[str] | None, public_hosts: set[str]) -> int:
    if url is None or forbidden_as(url[2]):
        return _NEVER
    return _PUBLIC if url[1].lower() == "https" and url[2] in public_hosts else _ANY
