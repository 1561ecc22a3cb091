"""Scores endpoints for a request by cached prefix, load and speed. The simulator runs it too."""

from collections.abc import Sequence
from operator import attrgetter

from msgspec import Struct

# The cost of prefilling a token, relative to waiting for one. Prefill delays every request on the
# engine, and its KV evicts other KV that must then be computed again.
PREFILL_WEIGHT = 4
# The cost of pulling a token from a peer, relative to prefilling it. Its KV still takes room.
PULL_COST_RATIO = 0.25
# The fixed part of the penalty for moving a conversation to another endpoint.
MIGRATION_TOKENS = 4096
# An endpoint is penalised once it has this many more recent requests than the least loaded one.
IMBALANCE_THRESHOLD = 2
# A part of that penalty is the same for every prompt, or short ones would gather on one endpoint.
# It levels off at these tokens, so as not to outweigh a long queue, and is half at this excess.
IMBALANCE_TOKENS = 32_000
HALF_IMBALANCE = 24
# A running request counts as this many, because its conversation will send more turns.
EXPECTED_TURNS = 8

_CACHED = attrgetter("cached_tokens")


class Demand(Struct, frozen=True, gc=False):
    """A request, in estimated tokens."""

    tokens: int
    static_tokens: int = 0  # the prefix that unrelated conversations share, such as a system prompt
    reply_tokens: float = 0.0  # a typical reply: what each running request still has to do
    tie_breaker: int = 0  # the same for every turn of a conversation
    spreads: bool = True  # if False, requests stay with their static prefix until it is busy
    is_rare: bool = False  # only one conversation has used the static prefix, so it is not copied
    pullable_tokens: int = 0  # the prefix that any candidate can pull from a peer


class Candidate(Struct, frozen=True, gc=False):
    """An endpoint's cache and load, as seen by one request."""

    seed: int  # for rendezvous hashing; the same in every gateway
    cached_tokens: int = 0
    is_home: bool = False  # the request extends the last prompt of a conversation held here
    in_flight: float = 0
    queued_tokens: int = 0  # still to prefill
    recent: int = 0  # how many of the latest requests went to this endpoint
    has_streak: bool = False  # it got all of the last few, so the others are idle now
    slowness: float = 1.0  # time per token, relative to the fastest endpoint


def choose(demand: Demand, candidates: Sequence[Candidate]) -> int:
    """The index of the candidate that the request should go to."""
    return cheapest(demand, candidates, costs(demand, candidates))


def cheapest(demand: Demand, candidates: Sequence[Candidate], scores: list[float]) -> int:
    """The index of the lowest score. Rendezvous hashing breaks ties alike in every gateway."""
    least = min(scores)
    if scores.count(least) == 1:
        return scores.index(least)
    tied = [number for number, score in enumerate(scores) if score == least]
    return min(tied, key=lambda number: _mix(demand.tie_breaker ^ candidates[number].seed))


def costs(demand: Demand, candidates: Sequence[Candidate]) -> list[float]:
    """What sending the request to each candidate would cost the fleet, in tokens of prefill.

    The request waits behind queued prefill and running replies, and then prefills its own part.
    Prefill that another endpoint would avoid is charged again for each request that it delays.
    """
    longest, pullable = max(map(_CACHED, candidates)), demand.pullable_tokens
    if longest > demand.static_tokens:
        scores, avoidable = _migration_costs(demand, candidates, longest), max(longest, pullable)
    else:
        scores, avoidable = _imbalance_costs(demand, candidates), demand.tokens
    for number, each in enumerate(candidates):
        waiting = each.queued_tokens + demand.reply_tokens * each.in_flight
        reused: float = each.cached_tokens
        if pullable > reused:
            reused += (pullable - reused) * (1 - PULL_COST_RATIO)
        prefill = PREFILL_WEIGHT * (demand.tokens - reused)
        delaying = (avoidable - reused) * each.in_flight
        scores[number] += (waiting + prefill + delaying) * each.slowness
    return scores


def _migration_costs(demand: Demand, candidates: Sequence[Candidate], longest: int) -> list[float]:
    """Penalises every endpoint but the one that holds the request's conversation."""
    at_home = any(each.is_home and each.cached_tokens == longest for each in candidates)
    penalty = demand.tokens + MIGRATION_TOKENS if at_home else 0.0
    return [0.0 if each.cached_tokens == longest else penalty for each in candidates]


def _imbalance_costs(demand: Demand, candidates: Sequence[Candidate]) -> list[float]:
    """For a new conversation, penalises endpoints that have had more than their share of requests.

    A small excess decides between endpoints that hold the same. One as large as the mean load, or
    a streak, also outweighs a cached system prompt.
    """
    past = demand.spreads and not demand.is_rare
    turns = EXPECTED_TURNS if demand.spreads else 1
    loads = [(past * each.recent + turns * each.in_flight) * each.slowness for each in candidates]
    threshold, mean = min(loads) + IMBALANCE_THRESHOLD, sum(loads) / len(loads)
    prefill_cost, penalties = PREFILL_WEIGHT * demand.static_tokens, []
    for each, load in zip(candidates, loads, strict=True):
        penalty = 2.0 * prefill_cost if past and each.has_streak else 0.0
        if load > threshold:
            excess = load - threshold
            penalty += prefill_cost * excess / mean
            penalty += past * IMBALANCE_TOKENS * excess / (excess + HALF_IMBALANCE)
        penalties.append(penalty)
    return penalties


def _mix(value: int) -> int:
    """SplitMix64's finalizer. Python's own hash of a pair is too regular to share ties evenly."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31
