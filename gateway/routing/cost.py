"""Where a request goes: one cost over cached prefix, load and speed. Pure, for simulators too."""

from collections.abc import Sequence
from operator import attrgetter

from msgspec import Struct

# A token prefilled costs more than a token waited for: it takes the engine's time from everyone,
# and its KV displaces some that must be computed again.
PREFILL_WEIGHT = 4
# A token pulled from a peer is not computed, but its KV takes the same room.
PULL_SHARE = 0.25  # of the cost of prefilling it
# What a conversation gives up, beyond its prompt, when it leaves the endpoint that it is on.
MOVE_TOKENS = 4096
# An endpoint may lead another by this many recent requests before it counts as ahead.
FAIR_LEAD = 2
# A running request stands for this many that its conversation has yet to send.
TURNS_TO_COME = 8

_CACHED = attrgetter("cached_tokens")


class Demand(Struct, frozen=True, gc=False):
    """A request, in estimated tokens."""

    tokens: int
    static_tokens: int = 0  # the head that unrelated conversations share
    reply_tokens: float = 0.0  # a typical reply: what each running request still has to do
    tie_breaker: int = 0  # the same for every turn of a conversation
    spreads: bool = True  # False: stay with a static prefix while its endpoint is idle
    is_rare: bool = False  # only one conversation has used that prefix: no cause to copy it yet
    pullable_tokens: int = 0  # the head that any candidate can pull from a peer


class Candidate(Struct, frozen=True, gc=False):
    """An endpoint, as it stands for this request."""

    seed: int  # the same in every gateway
    cached_tokens: int = 0
    is_home: bool = False  # the request extends the last prompt of a conversation held here
    in_flight: float = 0
    queued_tokens: int = 0  # still to prefill
    recent: int = 0  # requests that it was lately sent
    slowness: float = 1.0  # its time for a token, over that of the fastest


def choose(demand: Demand, candidates: Sequence[Candidate]) -> int:
    """The index of the candidate that the request should go to."""
    return cheapest(demand, candidates, costs(demand, candidates))


def cheapest(demand: Demand, candidates: Sequence[Candidate], prices: list[float]) -> int:
    """Ties go by rendezvous hash, and so alike in every gateway."""
    least = min(prices)
    if prices.count(least) == 1:
        return prices.index(least)
    tied = [number for number, price in enumerate(prices) if price == least]
    return min(tied, key=lambda number: _mix(demand.tie_breaker ^ candidates[number].seed))


def costs(demand: Demand, candidates: Sequence[Candidate]) -> list[float]:
    """What sending the request to each candidate would cost the fleet, in tokens of prefill.

    The request waits behind queued prefill and running replies, and then prefills its own part.
    Where it has a choice of how much that is, the difference also delays each running request.
    """
    longest, pullable = max(map(_CACHED, candidates)), demand.pullable_tokens
    if longest > demand.static_tokens:
        prices, avoidable = _moves(demand, candidates, longest), max(longest, pullable)
    else:
        prices, avoidable = _leads(demand, candidates), demand.tokens
    for number, each in enumerate(candidates):
        waiting = each.queued_tokens + demand.reply_tokens * each.in_flight
        spared: float = each.cached_tokens
        if pullable > spared:
            spared += (pullable - spared) * (1 - PULL_SHARE)
        own = PREFILL_WEIGHT * (demand.tokens - spared)
        delaying = (avoidable - spared) * each.in_flight
        prices[number] += (waiting + own + delaying) * each.slowness
    return prices


def _moves(demand: Demand, candidates: Sequence[Candidate], longest: int) -> list[float]:
    """A later turn pays to leave the endpoint that its conversation is on."""
    at_home = any(each.is_home and each.cached_tokens == longest for each in candidates)
    move = demand.tokens + MOVE_TOKENS if at_home else 0.0
    return [0.0 if each.cached_tokens == longest else move for each in candidates]


def _leads(demand: Demand, candidates: Sequence[Candidate]) -> list[float]:
    """A new conversation brings later turns with it, so it pays to join an endpoint that is ahead.

    Once the lead is as large as the mean, that outweighs a cached system prompt.
    """
    past = demand.spreads and not demand.is_rare
    running = TURNS_TO_COME if demand.spreads else 1
    busy = [(past * each.recent + running * each.in_flight) * each.slowness for each in candidates]
    fair, mean = min(busy) + FAIR_LEAD, sum(busy) / len(busy)
    stake = PREFILL_WEIGHT * demand.tokens
    return [stake * (each - fair) / mean if each > fair else 0.0 for each in busy]


def _mix(value: int) -> int:
    """SplitMix64's finalizer. Python's own hash of a pair is too regular to share ties evenly."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31
