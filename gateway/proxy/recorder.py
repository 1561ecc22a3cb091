"""The record stage: the one place where requests change load, limits, the index and usage."""

import time
from collections.abc import Sequence

from msgspec import Struct

from bus.cache import Answered, Dispatched, FinishedRequest
from bus.catalog import Prices, Rule
from bus.end_users import hashed_end_user
from bus.grant import is_internal
from bus.misses import MissEvidence
from bus.usage import HUNG_UP, HUNG_UP_CODE, NO_KEY, UsageRecord
from gateway.limits.admission import Admission
from gateway.prompt.end_users import end_user_in
from gateway.proxy.client import Outcome
from gateway.proxy.cost import cost_of, saving_of
from gateway.proxy.isolation import isolation_of
from gateway.proxy.router import Route, cached_model
from gateway.proxy.wait import Wait
from gateway.request import ParsedRequest, RequestHead
from gateway.state import GatewayState
from gateway.telemetry.request_log import log_request
from gateway.tracing import client_request_id
from gateway.upstream.token_counts import TokenCounts


class AttemptResult(Struct, frozen=True):
    route: Route
    sent_at: float
    first_byte_at: float | None
    ended_at: float
    complete: bool  # the engine's reply came to its end
    counts: TokenCounts
    estimated_output: int  # in tokens: a stream's events, or else by the reply's length


class Recorder:
    def __init__(self, state: GatewayState) -> None:
        self.counters = state.counters
        self._state = state

    def attempt_started(self, request: ParsedRequest, route: Route, now: float) -> None:
        state = self._state
        state.in_flight.change(route.endpoint.url, 1, route.uncached_tokens)
        event = route.event(Dispatched, request, state.name, now)
        state.publish_event(event)
        state.queues.dispatched(event)
        if not request.only_endpoint:  # a pin's warm-up keeps no model awake
            state.sleeping.count_running(route.rule.destination, 1)

    def first_byte(self, request: ParsedRequest, route: Route) -> None:
        self._state.in_flight.change(route.endpoint.url, 0, -route.uncached_tokens)
        self._state.needs_publish.set()
        if request.stream:
            self._state.unsent_first_tokens.append(request.head.request_id)
            self._state.queues.first_token(request.head.request_id)
        self.counters.pulls += bool(route.pull_from)

    def attempt_ended(self, request: ParsedRequest, result: AttemptResult) -> None:
        state, url = self._state, result.route.endpoint.url
        counted = not (request.is_prefill or is_internal(request.head.request_id))
        state.in_flight.change(
            url, -1, 0 if result.first_byte_at else -result.route.uncached_tokens
        )
        counts, output = result.counts, result.counts.completion or result.estimated_output
        event = Answered(
            request_id=request.head.request_id,
            gateway=state.name,
            endpoint=url,
            prompt_tokens=counts.prompt if result.complete else None,
            cached_tokens=counts.cached if result.complete else None,
            at=result.ended_at,
            served=result.first_byte_at is not None,
            counted_for=request.head.key.tenant if counted else "",
            output_tokens=output if result.complete else None,
        )
        state.publish_event(event)
        if result.route.endpoint.kv_events_id and request.prompt.hashes:
            finished = FinishedRequest(
                request_id=event.request_id,
                chain=result.route.chain,
                estimated_tokens=request.prompt.tokens,
                prompt_tokens=event.prompt_tokens,
                cached_tokens=event.cached_tokens,
            )
            state.finished_requests.add(result.route.endpoint.kv_events_id, finished)
        if not result.route.endpoint.health.up:
            state.update_queues()  # before its place is given to the next request
        state.queues.answered(event)
        if not request.only_endpoint:
            state.sleeping.count_running(result.route.rule.destination, -1)

    def release(self, admission: Admission, result: AttemptResult | None, hung_up: bool) -> None:
        """Ends a request's claim on its limits, and charges the tokens that it used."""
        admission.release(_billable_tokens(result, hung_up) if result else 0)
        self._state.needs_publish.set()

    def request_ended(
        self,
        head: RequestHead,
        model: str,
        rules: Sequence[Rule],
        request: ParsedRequest | None,
        result: AttemptResult | None,
        outcome: Outcome,
        wait: Wait | None,
    ) -> None:
        """`request` is None if the body was refused, and `result` if no endpoint was tried."""
        counts, first_byte_at = TokenCounts(), None
        if request and result:
            counts, first_byte_at = _usage(request, result, outcome.status), result.first_byte_at
            if first_byte_at and request.prompt.hashes:
                cache = self._cache_name(request, rules)
                evidence = _miss_evidence(request, cache, result, counts.completion, outcome)
                evidence.paused = wait is not None and wait.was_paused
                self._state.miss_evidence.add(
                    evidence, request, cache, result.route.uncached_tokens
                )
        internal = is_internal(head.request_id)
        alias = rules[0].model_alias if rules else ""
        cost, saved = (None, 0) if internal else self._charge(head, alias, request, result, outcome)
        error = None if outcome.status == HUNG_UP else outcome.error
        waited_for = wait.destination if wait else ""
        seconds = time.monotonic() - head.began
        first_byte_seconds = first_byte_at and min(
            max(first_byte_at - head.arrived_at, 0.0), seconds
        )
        record = UsageRecord(
            request_id=head.request_id,
            at=head.arrived_at,
            dev_key=NO_KEY if internal else head.key.id,
            tenant=head.key.tenant,
            api=head.path,
            model=model,
            model_alias=alias,
            destination=result.route.rule.destination if result else waited_for,
            endpoint=result.route.endpoint.url if result else "",
            replica=(result and result.route.endpoint.address.replica) or None,
            status=outcome.status,
            error_code=_error_code(outcome),
            error_detail=error.safe_detail if error else None,
            stream=bool(request and request.stream),
            prompt_tokens=counts.prompt,
            cached_tokens=counts.cached,
            completion_tokens=counts.completion,
            cost=cost,
            saved=saved,
            tenant_account=head.tenant.id,
            gateway=self._state.name,
            queue_ms=wait.seconds * 1000 if wait else 0.0,
            ttft_ms=None if first_byte_seconds is None else first_byte_seconds * 1000,
            duration_ms=seconds * 1000,
            user_agent=head.headers.get(b"user-agent", b"")[:256].decode(errors="replace"),
            end_user=self._end_user(head, request),
            client_request_id=client_request_id(head.headers),
        )
        log_request(record, head.trace, outcome.error)
        if not (head.grant and head.grant.pin):  # the request log omits pins' warm-ups
            self._state.refusals.add(record)
        if not internal:
            self.counters.add(record)

    def _charge(
        self,
        head: RequestHead,
        alias: str,
        request: ParsedRequest | None,
        result: AttemptResult | None,
        outcome: Outcome,
    ) -> tuple[int | None, int]:
        """Charges the budgets, at the prices on arrival. Returns the cost and the saving."""
        prices = head.routing_table.prices.get(alias)
        if prices is None:
            return None, 0
        if not (request and result and (result.first_byte_at or outcome.status == HUNG_UP)):
            return 0, 0
        cost, saved = _priced(prices, request, result)
        if cost:
            self._state.budgets.charge((head.key, head.tenant), cost, head.arrived_at)
        return cost, saved

    def _end_user(self, head: RequestHead, request: ParsedRequest | None) -> str | None:
        name = request.end_user if request else end_user_in(head.headers)
        if name and head.routing_table.hash_end_users:
            return hashed_end_user(self._state.secret, name)
        return name or None

    def _cache_name(self, request: ParsedRequest, rules: Sequence[Rule]) -> str:
        """The observer compares the prompts that have one cache name.

        It is that of the first rule's destination, whichever served the request. So a fallback
        has the same name, and so has a second alias of that destination.
        """
        rule = min(rules, key=lambda each: (each.priority, each.id))
        model = cached_model(request, rule, self._state.endpoints.of(rule.destination))
        return f"{rule.destination}/{model}"


def _error_code(outcome: Outcome) -> str | None:
    if outcome.status == HUNG_UP:
        return HUNG_UP_CODE
    if outcome.error:
        return outcome.error.code
    return None if outcome.status == 200 else "engine_error"  # an error event in its stream


def _usage(request: ParsedRequest, result: AttemptResult, status: int) -> TokenCounts:
    """Engines send their counts last, so a reply that was cut short gets our estimates."""
    counts = result.counts
    if status == 200 or not (result.first_byte_at or status == HUNG_UP):
        return counts
    return TokenCounts(
        request.prompt.tokens if counts.prompt is None else counts.prompt,
        counts.cached,
        (result.estimated_output or None) if counts.completion is None else counts.completion,
    )


def _priced(prices: Prices, request: ParsedRequest, result: AttemptResult) -> tuple[int, int]:
    """By our own estimates where the engine gave no counts, so that no reply is free.

    A reply that was cut short is credited with the reuse that routing expected.
    """
    counts = result.counts
    output = result.estimated_output if counts.completion is None else counts.completion
    if counts.prompt is None:
        prompt = request.prompt.tokens
        expected = 0 if result.complete else max(0, prompt - result.route.uncached_tokens)
        return cost_of(prices, prompt, expected, output), 0
    cached = counts.cached or 0
    saved = saving_of(prices, counts.prompt, cached) if cached else 0
    return cost_of(prices, counts.prompt, cached, output), saved


def _billable_tokens(result: AttemptResult, hung_up: bool) -> int:
    """Uncached input plus output, by our own estimate where the engine gave no counts."""
    counts = result.counts
    if counts.prompt is not None:
        output = result.estimated_output if counts.completion is None else counts.completion
        return max(0, counts.prompt - (counts.cached or 0)) + output
    used = result.route.uncached_tokens + result.estimated_output
    return used if result.first_byte_at or hung_up else 0


def _miss_evidence(
    request: ParsedRequest,
    cache_name: str,
    result: AttemptResult,
    completion_tokens: int | None,
    outcome: Outcome,
) -> MissEvidence:
    """Describes a served request to the observer, which explains its misses."""
    route = result.route
    isolation = isolation_of(request, route, route.endpoint.rejected_fields)
    chain = request.chain(cache_name, len(request.prompt.hashes))
    mark_mask = _first_hash(chain.hashes) ^ _first_hash(route.chain.hashes)
    return MissEvidence(
        request.head.request_id,
        result.sent_at,
        result.ended_at,
        route.endpoint.url,
        chain,
        mark_mask,
        request.prompt.places,
        request.reusable_segments,
        result.counts.prompt,
        result.counts.cached,
        completion_tokens,
        route.endpoint.capacity_tokens,
        route.endpoint.health.refused_at,
        route.scores,
        replica=route.endpoint.address.replica,
        engine=route.endpoint.dialect.name,
        cut_short=outcome.status != 200,
        tenant_marked=isolation.marked,
        reuse_hidden=isolation.no_reuse,
        destination=route.rule.destination,
        protected=request.protected_segments,
    )


def _first_hash(hashes: bytes) -> int:
    return int.from_bytes(hashes[:8], "little", signed=True)
