"""Gathers what routing needs to know about each endpoint, and takes its choice."""

from collections.abc import Sequence
from math import inf

from msgspec import Struct

from bus.cache import Chain
from gateway.endpoints.endpoint import Endpoint
from gateway.request import ParsedRequest
from gateway.routing.cost import Candidate, Demand, cheapest, costs
from gateway.routing.pulls import MIN_PULL_TOKENS, NO_DONOR, find_donor
from gateway.state import GatewayState
from radix_cache import Prefix

NOTICEABLY_SLOWER = 1.5
MAX_SLOWNESS = 8.0


class Choice(Struct, frozen=True, gc=False):
    endpoint: Endpoint
    held_tokens: int
    uncached_tokens: int  # those that it is expected to prefill
    pull_from: str = ""


def select(
    state: GatewayState, job: ParsedRequest, chain: Chain, endpoints: Sequence[Endpoint], now: float
) -> Choice:
    """The best of these endpoints, which are all of one destination."""
    prompt, prefix, donor = job.prompt, Prefix(chain.hashes, chain.tenant), NO_DONOR
    endpoint = endpoints[0]
    if endpoint.pulls and len(peers := state.endpoints.of(endpoint.address.destination)) > 1:
        donor = find_donor(state.index, prompt, prefix, peers)
    if len(endpoints) > 1:
        endpoint, held = _weigh(state, job, prefix, endpoints, donor.reported_tokens, now)
    else:
        job.weighed = None
        held = sum(prompt.sizes[: state.index.held(endpoint.url, prefix).segments])
    if donor.tokens - held >= MIN_PULL_TOKENS and endpoint.pulls:
        return Choice(endpoint, held, prompt.tokens - max(held, donor.reported_tokens), donor.url)
    return Choice(endpoint, held, prompt.tokens - held)


def _weigh(
    state: GatewayState,
    job: ParsedRequest,
    prefix: Prefix,
    endpoints: Sequence[Endpoint],
    pullable_tokens: int,
    now: float,
) -> tuple[Endpoint, int]:
    """The cheapest endpoint, and the tokens that it holds."""
    prompt, index = job.prompt, state.index
    urls = [endpoint.url for endpoint in endpoints]
    best_pace = min([endpoint.seconds_per_token or inf for endpoint in endpoints])
    candidates = []
    static_forks = []  # for each endpoint that holds just the static prefix
    for endpoint, recent in zip(endpoints, index.recent(urls), strict=True):
        segments, is_tip, forks = index.held(endpoint.url, prefix)
        if 0 < segments == prompt.static:
            static_forks.append(forks)
        in_flight, queued = state.in_flight.of(endpoint.url)
        slowness = endpoint.seconds_per_token / best_pace
        candidates.append(
            Candidate(
                endpoint.seed,
                cached_tokens=sum(prompt.sizes[:segments]),
                is_home=is_tip and segments < job.covered,
                in_flight=in_flight and in_flight * endpoint.health.ramp(now),
                queued_tokens=queued,
                recent=recent,
                slowness=min(slowness, MAX_SLOWNESS) if slowness >= NOTICEABLY_SLOWER else 1.0,
            )
        )
    demand = Demand(
        prompt.tokens,
        static_tokens=sum(prompt.sizes[: prompt.static]),
        reply_tokens=min([endpoint.reply_tokens for endpoint in endpoints]),
        tie_breaker=job.tie_breaker,
        is_rare=bool(static_forks) and not any(static_forks),
        spreads=job.key.skills.radix_cache_attention or not job.covered,
        pullable_tokens=pullable_tokens,
    )
    prices = costs(demand, candidates)
    job.weighed = urls, candidates, prices
    chosen = cheapest(demand, candidates, prices)
    return endpoints[chosen], candidates[chosen].cached_tokens
