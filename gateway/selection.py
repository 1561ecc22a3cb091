"""Gathers what routing needs to know about each endpoint, and takes its choice."""

from collections.abc import Sequence
from math import inf

from bus.cache import Chain
from gateway.endpoint import Endpoint
from gateway.job import Job
from gateway.replica import Replica
from gateway.routing import Candidate, Demand, cheapest, costs
from radix_cache import Prefix

NOTICEABLY_SLOWER = 1.5
MAX_SLOWNESS = 8.0


def select(
    replica: Replica, job: Job, chain: Chain, endpoints: Sequence[Endpoint], now: float
) -> tuple[Endpoint, int]:
    """The endpoint for this job, and the tokens that it is expected to have to prefill."""
    prompt, index = job.prompt, replica.index
    prefix = Prefix(chain.hashes, chain.tenant)
    if len(endpoints) == 1:
        job.weighed = None
        segments = index.held(endpoints[0].url, prefix).segments
        return endpoints[0], prompt.tokens - sum(prompt.sizes[:segments])

    urls = [endpoint.url for endpoint in endpoints]
    best_pace = min([endpoint.pace or inf for endpoint in endpoints])
    candidates = []
    static_forks = []  # for each endpoint that holds just the static prefix
    for endpoint, recent in zip(endpoints, index.recent(urls), strict=True):
        segments, is_tip, forks = index.held(endpoint.url, prefix)
        if 0 < segments == prompt.static:
            static_forks.append(forks)
        in_flight, queued = replica.loads.of(endpoint.url)
        slowness = endpoint.pace / best_pace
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
    )
    prices = costs(demand, candidates)
    job.weighed = urls, candidates, prices
    chosen = cheapest(demand, candidates, prices)
    return endpoints[chosen], prompt.tokens - candidates[chosen].cached_tokens
