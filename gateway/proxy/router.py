"""The route stage: gathers what the routing cost needs to know, and picks an endpoint."""

from collections.abc import Callable, Collection, Iterator, Sequence
from math import inf
from typing import TypeVar

from msgspec import Struct, structs

from bus.cache import Chain, RequestEvent
from bus.catalog import Rule
from bus.misses import CandidateScore, CandidateStatus
from gateway.endpoints.endpoint import Endpoint
from gateway.endpoints.health import State
from gateway.endpoints.registry import Endpoints
from gateway.limits.in_flight import InFlight
from gateway.request import ParsedRequest
from gateway.routing.cost import Candidate, Demand, cheapest, costs
from gateway.routing.index import Index
from gateway.routing.pulls import MIN_PULL_TOKENS, NO_DONOR, find_donor
from radix_cache import Prefix

NOTICEABLY_SLOWER = 1.5
MAX_SLOWNESS = 8.0
MAX_SCORES = 16
MIN_SPLIT_TOKENS = 64  # fewer delay the decode engine's batch less than a KV transfer would

_Event = TypeVar("_Event", bound=RequestEvent)


class Route(Struct, frozen=True):
    """Where a request goes, and what it should find there. Token counts are estimates."""

    rule: Rule
    endpoint: Endpoint
    chain: Chain
    held_tokens: int
    uncached_tokens: int  # those that the endpoint is expected to prefill
    scores: list[CandidateScore]  # why each endpoint of the alias was chosen or not
    pull_from: str = ""
    most_cached: int | None = None  # set once another engine has prefilled the rest
    seems_too_long: bool = False  # the engine should refuse it, so the queue does not count it

    def event(self, kind: type[_Event], request: ParsedRequest, gateway: str, now: float) -> _Event:
        return kind(
            request_id=request.head.request_id,
            gateway=gateway,
            endpoint=self.endpoint.url,
            chain=self.chain,
            at=now,
            estimated_tokens=request.prompt.tokens,
            capacity_tokens=self.endpoint.capacity_tokens,
            destination="" if self.seems_too_long else self.rule.destination,
            flow=request.flow,
            static_segments=request.prompt.static,
            replies=request.replies,
            stream=request.stream,
        )


class Router:
    def __init__(self, endpoints: Endpoints, index: Index, in_flight: InFlight) -> None:
        self.endpoints = endpoints
        self._index = index
        self._in_flight = in_flight

    def route(
        self,
        request: ParsedRequest,
        rules: list[Rule],
        eligible: Callable[[Endpoint], bool],
        failed: Collection[Endpoint],
    ) -> Route | None:
        """The best eligible endpoint of the first rule that has one."""
        only = request.only_endpoint
        for rule in rules:
            peers, model = self.endpoints.of(rule.destination), rule.upstream_model or request.model
            endpoints = [
                each
                for each in self.endpoints.serving(rule.destination, model)
                if (each.url == only if only else not each.draining) and eligible(each)
            ]
            if not endpoints:
                continue
            endpoints = [it for it in endpoints if it.health.state is State.HEALTHY] or endpoints
            decoding = [each for each in endpoints if each.role != "prefill"]
            route = self._select(request, rule, decoding or endpoints)
            scores = route.scores
            if len(rules) > 1 or len(peers) > len(scores):
                scores += self._unscored(rules, rule, failed, {each.url for each in scores})
            if len(scores) > MAX_SCORES:
                scores.sort(key=lambda each: (each.standing != "chosen", -(each.held_tokens or 0)))
                del scores[MAX_SCORES:]
            return route
        return None

    def route_among(
        self, request: ParsedRequest, earlier: Route, endpoints: Sequence[Endpoint]
    ) -> Route:
        """Routes a request that has waited, to one of the endpoints that can now take it."""
        route = self._select(request, earlier.rule, endpoints)
        listed = {each.url for each in route.scores}
        for score in earlier.scores:
            if score.url not in listed:
                standing = "weighed" if score.standing == "chosen" else score.standing
                route.scores.append(structs.replace(score, standing=standing))
        return route

    def route_prefill(self, request: ParsedRequest, decode: Route) -> Route | None:
        """The engine that is to prefill for `decode`. None if it should prefill for itself."""
        prompt = request.prompt
        # Only a prompt that an engine may keep whole can be pulled from it.
        transferable = 0 < len(prompt.hashes) == request.reusable_segments
        if not transferable or request.only_endpoint or decode.uncached_tokens < MIN_SPLIT_TOKENS:
            return None
        endpoints = [
            each
            for each in self.endpoints.of(decode.rule.destination)
            if each.role == "prefill" and each.serves_pulls and not each.draining
        ]
        if not endpoints:
            return None
        route = self._select(request, decode.rule, endpoints)
        static_tokens = sum(prompt.sizes[: prompt.static])
        if not decode.pull_from and static_tokens < route.held_tokens <= decode.held_tokens:
            # The decode engine also has the KV of its last reply, which no index shows.
            return structs.replace(route, pull_from=decode.endpoint.url)
        return route

    def _select(self, request: ParsedRequest, rule: Rule, endpoints: Sequence[Endpoint]) -> Route:
        endpoint, peers = endpoints[0], self.endpoints.of(rule.destination)
        chain = request.chain(cached_model(request, rule, peers))
        prompt, prefix, donor = request.prompt, Prefix(chain.hashes, chain.tenant), NO_DONOR
        if endpoint.can_pull and len(peers) > 1:
            donor = find_donor(self._index, prompt, prefix, peers)
        if len(endpoints) > 1:
            chosen, scores = self._score(request, prefix, endpoints, donor.reported_tokens)
            endpoint, held = endpoints[chosen], scores[chosen].held_tokens or 0
        else:
            held = sum(prompt.sizes[: self._index.match(endpoint.url, prefix).segments])
            scores = [CandidateScore(endpoint.url, "chosen", held)]
        if donor.tokens - held >= MIN_PULL_TOKENS and endpoint.can_pull:
            uncached = prompt.tokens - max(held, donor.reported_tokens)
            return Route(rule, endpoint, chain, held, uncached, scores, donor.url)
        return Route(rule, endpoint, chain, held, prompt.tokens - held, scores)

    def _score(
        self,
        request: ParsedRequest,
        prefix: Prefix,
        endpoints: Sequence[Endpoint],
        pullable_tokens: int,
    ) -> tuple[int, list[CandidateScore]]:
        """The position of the cheapest endpoint, and every endpoint's score."""
        prompt, index = request.prompt, self._index
        urls = [endpoint.url for endpoint in endpoints]
        fastest = min([endpoint.seconds_per_token or inf for endpoint in endpoints])
        candidates = []
        static_forks = []  # for each endpoint that holds just the static prefix
        recent, streak = index.recent(urls)
        for number, endpoint in enumerate(endpoints):
            segments, is_tip, forks = index.match(endpoint.url, prefix)
            if 0 < segments == prompt.static:
                static_forks.append(forks)
            in_flight, queued = self._in_flight.of(endpoint.url)
            slowness = endpoint.seconds_per_token / fastest
            candidates.append(
                Candidate(
                    endpoint.seed,
                    cached_tokens=sum(prompt.sizes[:segments]),
                    is_home=is_tip and segments < request.reusable_segments,
                    in_flight=in_flight and in_flight * endpoint.health.slow_start_factor(),
                    queued_tokens=queued,
                    recent=recent[number],
                    has_streak=number == streak,
                    slowness=min(slowness, MAX_SLOWNESS) if slowness >= NOTICEABLY_SLOWER else 1.0,
                )
            )
        demand = Demand(
            prompt.tokens,
            static_tokens=sum(prompt.sizes[: prompt.static]),
            reply_tokens=min([endpoint.reply_tokens for endpoint in endpoints]),
            tie_breaker=request.tie_breaker,
            is_rare=bool(static_forks) and not any(static_forks),
            spreads=request.head.key.skills.radix_cache_attention or not request.reusable_segments,
            pullable_tokens=pullable_tokens,
        )
        prices = costs(demand, candidates)
        chosen = cheapest(demand, candidates, prices)
        scores = [
            CandidateScore(
                url,
                "weighed",
                each.cached_tokens,
                round(each.in_flight),
                each.queued_tokens,
                round(price),
            )
            for url, each, price in zip(urls, candidates, prices, strict=True)
        ]
        scores[chosen].standing = "chosen"
        return chosen, scores

    def _unscored(
        self, rules: list[Rule], chosen: Rule, failed: Collection[Endpoint], listed: set[str]
    ) -> Iterator[CandidateScore]:
        for rule in rules:
            for endpoint in self.endpoints.of(rule.destination):
                if endpoint.url not in listed:
                    listed.add(endpoint.url)
                    yield CandidateScore(endpoint.url, _why_unscored(endpoint, chosen, failed))


def cached_model(request: ParsedRequest, rule: Rule, endpoints: Sequence[Endpoint]) -> str:
    """The name that tells this request's model from the others that the endpoints cache.

    It is empty for their only base model, since every alias then leads to the same cache.
    """
    if not endpoints or endpoints[0].dialect.takes_directive:
        return ""
    asked = rule.upstream_model or request.model
    if any(endpoint.adapters and endpoint.is_adapter(asked) for endpoint in endpoints):
        return asked
    listed = {name for endpoint in endpoints for name in endpoint.base_models}
    return "" if len(listed) == 1 else asked


def _why_unscored(
    endpoint: Endpoint, chosen: Rule, failed: Collection[Endpoint]
) -> CandidateStatus:
    if endpoint.draining:
        return "draining"
    if endpoint in failed:
        return "failed"
    if not endpoint.health.up:
        return "down"
    is_peer = endpoint.address.destination == chosen.destination and endpoint.role != "prefill"
    return "skipped" if is_peer else "standby"
