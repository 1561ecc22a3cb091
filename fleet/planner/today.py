"""A destination as it is today: its engines, its recent traffic, and the hit rate that it gets."""

from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct

from bus.catalog import EngineOptions
from bus.runtimes import ACE
from fleet.endpoints.status import Presence, endpoints
from fleet.live.traffic import SentRequest, traffic
from fleet.live.tree_mirrors import tree_mirrors
from fleet.models import Destination
from fleet.planner.slowness import fit_slowness
from gateway.simulator.batching_engine import Slowness
from gateway.simulator.replay import MAX_ENGINES, Setup


class Today(Struct, frozen=True, kw_only=True):
    """It is stored as JSON, so add fields but never rename them. Sizes are of each engine."""

    engines: int
    capacity_tokens: int | None  # None: the engines do not state it
    host_tokens: int  # host memory and disk together
    pinned_tokens: int
    pinned_share: float
    policy: str
    ace_engines: bool
    slowness: Slowness | None
    requests: int  # the newest of the traffic, which these very engines served
    measured_hit_rate: float | None

    def setup(self) -> Setup | None:
        """None if it has no engine, or their size is not known."""
        if not (self.engines and self.capacity_tokens):
            return None
        return Setup(
            self.capacity_tokens,
            min(self.engines, MAX_ENGINES),
            self.policy,
            host_tokens=self.host_tokens,
            ace_engines=self.ace_engines,
        )


def recent_traffic(destination: Destination) -> list[SentRequest]:
    """An outside destination may have been renamed, so its endpoints' requests count too."""
    return [
        sent
        for sent in traffic.recent()
        if sent.destination == destination.name or sent.endpoint in destination.endpoints
    ]


def busiest_destination() -> Destination | None:
    return max(
        Destination.objects.filter(name__in=(requests := traffic.requests_by_destination())),
        key=lambda destination: requests[destination.name],
        default=None,
    )


def read_today(destination: Destination, replayed: Sequence[SentRequest]) -> Today:
    """`replayed` is the traffic in the plan's trace, which is none for an upload."""
    options = destination.deployment.options if destination.hosted else {}
    is_ace, defaults = destination.hosted and destination.engine == ACE, EngineOptions()
    caches = [each for each in tree_mirrors.trees() if each.destination == destination.name]
    sizes = [each.capacity_tokens for each in caches if each.capacity_tokens]
    configured = destination.kv_capacity_tokens or options.get("kv_tokens")
    changed_at = traffic.changed_at.get(destination.name, 0)
    current = [sent for sent in replayed if sent.at >= changed_at]
    return Today(
        engines=_engines(destination),
        capacity_tokens=round(fmean(sizes)) if sizes else configured,
        host_tokens=options.get("host_kv_tokens", 0) + options.get("disk_kv_tokens", 0),
        pinned_tokens=max((each.pinned_tokens for each in caches), default=0),
        pinned_share=options.get("pinned_share", defaults.pinned_share),
        policy=options.get("eviction", defaults.eviction) if is_ace else "lru",
        ace_engines=is_ace,
        slowness=fit_slowness(recent_traffic(destination)),
        requests=len(current),
        measured_hit_rate=_hit_rate(current),
    )


def _engines(destination: Destination) -> int:
    if destination.hosted:
        return destination.deployment.replicas
    own = [each for each in endpoints(Presence.now()) if each.destination == destination.name]
    return sum(not each.draining for each in own)


def _hit_rate(served: Sequence[SentRequest]) -> float | None:
    reported = [sent for sent in served if sent.cached_tokens is not None]
    prompt_tokens = sum(sent.prompt_tokens or 0 for sent in reported)
    cached_tokens = sum(sent.cached_tokens or 0 for sent in reported)
    return cached_tokens / prompt_tokens if prompt_tokens else None
