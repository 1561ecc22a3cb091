"""Finds the ACE engine that another can pull a prompt's prefix from, in place of prefilling it."""

from collections.abc import Sequence
from typing import NamedTuple

from gateway.endpoints.endpoint import Endpoint
from gateway.prompt.segments import Prompt
from gateway.routing.index import Index
from radix_cache import Prefix

MIN_PULL_TOKENS = 32  # fewer are computed in the time that a call takes


class Donor(NamedTuple):
    """An engine to pull from. Its token counts are in the prompt's own estimate."""

    url: str = ""
    tokens: int = 0
    reported_tokens: int = 0  # the rest may still be in prefill


NO_DONOR = Donor()


def find_donor(
    index: Index, prompt: Prompt, prefix: Prefix, endpoints: Sequence[Endpoint]
) -> Donor:
    """The endpoint that holds the longest prefix, even if it is busy, drained or stopping."""
    sources = [endpoint.url for endpoint in endpoints if endpoint.serves_pulls]
    segments, url = max(
        ((index.match(url, prefix).segments, url) for url in sources), default=(0, "")
    )
    if not segments:
        return NO_DONOR
    reported = index.endpoints[url].tree.match(prefix).length
    return Donor(url, sum(prompt.sizes[:segments]), sum(prompt.sizes[:reported]))
