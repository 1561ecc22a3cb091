"""One request's stages: parse, admit, route, wake, queue, send, relay and record."""

import logging
from collections.abc import Callable
from typing import TypeVar

from bus.catalog import Rule
from bus.usage import HUNG_UP
from gateway.apis import APIS
from gateway.apis.responses.stored import RefersToStore
from gateway.errors import ApiError, ClientGone
from gateway.limits.admission import Admission
from gateway.limits.rate_limits import Holder
from gateway.limits.uploads import QUICK_BODY_BYTES, decompress
from gateway.prompt.steering import steering_fields
from gateway.proxy.client import Client, Outcome, error_events, refusal
from gateway.proxy.failover import Failover
from gateway.proxy.media_urls import with_allowed_media
from gateway.proxy.recorder import Recorder
from gateway.proxy.relay import relay
from gateway.proxy.router import Route, Router
from gateway.proxy.wait import Wait
from gateway.request import ParsedRequest, RequestHead, is_quick, parse_request, translate
from gateway.routing.rules import RoutingTable, in_order
from gateway.state import GatewayState
from gateway.store import TenantStore

T = TypeVar("T")

log = logging.getLogger(__name__)


class RequestHandler:
    """Keeps what each stage returned, so that a request is recorded wherever it ends."""

    def __init__(
        self,
        state: GatewayState,
        router: Router,
        recorder: Recorder,
        store: TenantStore,
        head: RequestHead,
        client: Client,
    ) -> None:
        self._state = state
        self._router = router
        self._recorder = recorder
        self._store = store
        self._head = head
        self._client = client
        is_warm_up = head.grant and head.grant.pin  # the fleet's own request, which no limit binds
        self._holders: tuple[Holder, ...] = () if is_warm_up else (head.key, head.tenant)
        admission = self._admission = Admission(state.in_flight, *self._holders)
        client.limit_headers = lambda: APIS[head.path].limit_headers(admission.allowances())
        self._model = ""
        self._rules: list[Rule] = []
        self._request: ParsedRequest | None = None
        self._wait: Wait | None = None  # both from admission on
        self._failover: Failover | None = None

    async def run(self, routing_table: RoutingTable) -> None:
        outcome = Outcome(HUNG_UP)
        try:
            outcome = await self._serve(routing_table)
        except ApiError as error:
            outcome = self._refuse(error)
        except ClientGone:
            return
        except Exception:
            log.exception("The gateway failed.", extra={"request_id": self._head.request_id})
            message = "The gateway failed. Its log says why."
            outcome = self._refuse(ApiError(500, "internal_error", message))
        finally:
            self._record(outcome)
        await self._client.finish(outcome)

    async def _serve(self, routing_table: RoutingTable) -> Outcome:
        request = self._request = await self._read()
        request.api.store_in(self._store)
        rules = self._rules = routing_table.rules(self._head.key, request.model)
        answer = request.api.answer_at_once(request.prompt.tokens)
        if answer is not None:
            return Outcome(200, answer)
        if budgeted := [each for each in self._holders if each.budget is not None]:
            is_priced = rules[0].model_alias in routing_table.prices
            await self._state.budgets.check(budgeted, self._head.arrived_at, is_priced=is_priced)
        rules = routing_table.serving(rules, request.api.route, request.model)
        rules = routing_table.allowing(rules, steering_fields(request.fields))
        if request.prompt.media_references:
            request, rules = await with_allowed_media(request, rules, self._state.secret)
            self._request = request
        rules = in_order(rules, request.conversation)
        route = self._router.route(request, rules, lambda endpoint: endpoint.is_ready, ())
        await self._admit(request, route)
        wait = self._wait = Wait(self._state, self._router, request)
        failover = self._failover = Failover(self._router, wait, self._recorder, request, rules)
        self._client.watch(failover.hang_up, self._keep_alive if request.stream else None)
        try:
            attempt = await failover.send(route)  # queues, and routes again after a failure
        finally:
            self._name_endpoint()
        return await relay(request.api, attempt, self._client)

    def _keep_alive(self) -> bytes:
        assert self._request
        self._name_endpoint()
        return self._request.api.keep_alive()

    def _name_endpoint(self) -> None:
        if self._failover and self._failover.attempt:
            self._client.endpoint = self._failover.attempt.endpoint.url

    def _refuse(self, error: ApiError) -> Outcome:
        api = self._request.api if self._request else None
        if api and (self._client.streaming or api.reports_in_stream(error)):
            return error_events(api, error)
        return refusal(APIS[self._head.path], error)

    async def _read(self) -> ParsedRequest:
        uploads, head = self._state.uploads, self._head
        await self._admission.check()
        body = await uploads.read(self._client.receive, head.headers, head.key.id)
        if encoding := head.headers.get(b"content-encoding"):
            body = await self._decompress(body, encoding)
        try:
            return await self._parse(body)
        except RefersToStore as references:
            self._admission.admit()  # a look in Redis counts, even if it finds nothing
            body = await references.resolved_body(self._store)
        return await self._parse(body)

    async def _decompress(self, body: bytes, encoding: bytes) -> bytes:
        plain = (
            decompress(body, encoding, QUICK_BODY_BYTES) if len(body) <= QUICK_BODY_BYTES else None
        )
        if plain is None:
            plain = await self._in_thread(lambda body: decompress(body, encoding), body)
        return plain or b""

    async def _parse(self, body: bytes) -> ParsedRequest:
        if is_quick(self._head, body):
            return self._parse_body(body)
        return await self._in_thread(self._parse_body, body)

    async def _in_thread(self, parse: Callable[[bytes], T], body: bytes) -> T:
        self._admission.admit()  # this is costly, so the request counts even if it is refused
        return await self._state.uploads.parse_in_thread(parse, body, self._head.key.id)

    def _parse_body(self, body: bytes) -> ParsedRequest:
        api, self._model = translate(self._head, body)
        return parse_request(self._head, api, self._model, self._state.secret)

    async def _admit(self, request: ParsedRequest, route: Route | None) -> None:
        """Reserves the uncached input and a typical reply, where the request would go now."""
        if self._admission.limits_tokens:
            tokens = request.prompt.tokens
            if route:
                tokens = route.uncached_tokens + request.output_tokens(route.endpoint.reply_tokens)
            await self._admission.reserve(max(1, tokens))
        self._admission.admit()

    def _record(self, outcome: Outcome) -> None:
        """Runs before the last byte, so that the client's next request sees the new counts."""
        self._client.stop_watching()
        if self._request:
            self._request.api.close()
        result = self._failover.close() if self._failover else None
        if self._wait:
            self._wait.close()
        self._recorder.release(self._admission, result, self._client.hung_up)
        self._recorder.request_ended(
            self._head, self._model, self._rules, self._request, result, outcome, self._wait
        )
