"""Routes and sends until an endpoint answers. A request runs on one endpoint at a time."""

import logging
from collections import Counter
from math import inf

from msgspec import structs

from bus.catalog import Rule
from gateway.endpoints.endpoint import Endpoint
from gateway.errors import ApiError, ClientGone, ContextLengthExceeded, Unsupported
from gateway.proxy.attempt import Attempt
from gateway.proxy.recorder import AttemptResult, Recorder
from gateway.proxy.router import Route, Router
from gateway.proxy.wait import Wait
from gateway.request import ParsedRequest
from gateway.upstream import Unreachable, UpstreamError

# Each priority has these limits of its own, so that a fallback always gets its turn.
MAX_DELIVERIES = 2  # so that a request that crashes engines cannot take them all
MAX_ATTEMPTS = 8  # with those that could not connect

log = logging.getLogger(__name__)


class Failover:
    def __init__(
        self,
        router: Router,
        wait: Wait,
        recorder: Recorder,
        request: ParsedRequest,
        rules: list[Rule],
    ) -> None:
        """`rules` are in the order in which to try them."""
        self.attempt: Attempt | None = None  # the one that answered, or else the latest
        self._router = router
        self._wait = wait
        self._recorder = recorder
        self._request = request
        self._rules = rules
        self._attempts: list[Attempt] = []
        self._first_route: Route | None = None
        self._prefill: Attempt | None = None
        self._most_cached: int | None = None
        self._deliveries: Counter[int] = Counter()  # by priority
        self._error: ApiError | None = None
        self._retry_endpoint: Endpoint | None = None
        self._overflows: dict[str, int] = {}  # each destination that was too small, and its window
        self._hung_up = False

    async def send(self, first_route: Route | None) -> Attempt:
        """The attempt whose reply has begun. Raises ApiError or ClientGone."""
        self._first_route = first_route
        while attempt := await self._next(last_resort=True) or await self._wait_for_new_endpoint():
            self.attempt = attempt
            if attempt.endpoint.role == "decode" and self._prefill is None:
                await self._prefill_elsewhere(attempt)
            if await self._try(attempt):
                return attempt
        if self._hung_up:
            raise ClientGone
        error = self._error or self._wait.wake.error()
        raise error or self._no_endpoint("none is registered, ready or undrained")

    def hang_up(self) -> None:
        self._hung_up = True
        self._wait.hang_up()
        for attempt in (self.attempt, self._prefill):
            if attempt:
                attempt.abort("the client hung up")

    def close(self) -> AttemptResult | None:
        """Ends `self.attempt`, and returns its result."""
        self._error = None  # its traceback refers back to this object
        return self.attempt.finish() if self.attempt else None

    async def _try(self, attempt: Attempt) -> bool:
        """Whether the reply has begun. A failure is noted, with where else to try."""
        try:
            await attempt.send()
        except Unreachable as error:
            self._log(attempt, str(error))
            self._deliveries[attempt.route.rule.priority] -= 1
            self._error = self._error or self._no_endpoint(str(error))
        except UpstreamError as error:
            self._log(attempt, str(error))
            self._note_no_reply(attempt, error)
        except ApiError as error:
            self._log(attempt, f"it answered {error.status}")  # its words may quote the prompt
            self._note_refusal(attempt, error)
        else:
            return True
        attempt.finish()
        return False

    def _note_no_reply(self, attempt: Attempt, error: UpstreamError) -> None:
        if not attempt.aborted:  # the engine may only have closed an idle connection
            self._retry_endpoint = attempt.endpoint
        elif not attempt.is_lost:
            self._rules = []  # the engine may still be running the request
        if not self._overflows:
            status = 504 if attempt.aborted else 502
            self._error = ApiError(status, "engine_failed", f"The engine did not answer: {error}.")

    def _note_refusal(self, attempt: Attempt, error: ApiError) -> None:
        """After an overflow the client gets that error, by which it knows to shorten its prompt."""
        if isinstance(error, ContextLengthExceeded):
            window = max(error.window or 0, attempt.endpoint.window or 0)
            self._overflows[attempt.route.rule.destination] = window
            self._deliveries[attempt.route.rule.priority] -= 1
            self._error = error
        elif isinstance(error, Unsupported):
            self._deliveries[attempt.route.rule.priority] -= 1
            self._error = self._error or error
        elif not self._overflows:
            self._error = error
            if error.status < 500 and error.status not in (404, 429):  # another may have the model
                self._rules = []

    async def _prefill_elsewhere(self, decode: Attempt) -> None:
        """Asks a prefill engine for one token, so that the decode engine can pull the prompt.

        After any failure here, the decode engine prefills for itself.
        """
        route = self._router.route_prefill(self._request, decode.route)
        if route is None:
            return
        prefill = self._prefill = Attempt(
            self._request.prefill_only(), route, self._recorder, optional=True
        )
        try:
            await prefill.send()
        except (ApiError, Unreachable):
            self._log(prefill, "it refused the prefill")
        except UpstreamError as error:
            self._log(prefill, str(error))
            self._deliveries[route.rule.priority] += 1  # the request may have crashed the engine
        else:
            prefill.whole_reply()
            self._most_cached = prefill.finish().counts.cached or 0
            decode.route = structs.replace(
                decode.route, pull_from=route.endpoint.url, most_cached=self._most_cached
            )
            self._recorder.counters.split_prefills += 1
        finally:
            prefill.finish()

    async def _wait_for_new_endpoint(self) -> Attempt | None:
        """In a rolling restart, waits briefly for the replacement endpoint, then retries there."""
        if not self.attempt or self._overflows or self.attempt.route.rule not in self._open_rules():
            return None
        await self._router.endpoints.wait_for_loading_engine(self.attempt.route.rule.destination)
        return await self._next(last_resort=False)

    def _open_rules(self) -> list[Rule]:
        """The rules that may still be tried."""
        if self._hung_up:
            return []
        if not self._attempts:
            return self._rules
        attempts = Counter(attempt.route.rule.priority for attempt in self._attempts)
        return [
            rule
            for rule in self._rules
            if self._deliveries[rule.priority] < MAX_DELIVERIES
            and attempts[rule.priority] < MAX_ATTEMPTS
        ]

    def _may_fit(self, endpoint: Endpoint) -> bool:
        """Whether the prompt may fit, given the overflows so far."""
        if not self._overflows:
            return True
        if endpoint.address.destination in self._overflows:
            return (endpoint.window or 0) > max(self._overflows.values())
        largest = max(filter(None, endpoint.models.values()), default=inf)
        return largest > max(self._overflows.values())

    async def _next(self, last_resort: bool) -> Attempt | None:
        request, rules, router = self._request, self._open_rules(), self._router
        tried = [attempt.endpoint for attempt in self._attempts]

        def is_untried(endpoint: Endpoint) -> bool:
            return endpoint not in tried and self._may_fit(endpoint)

        route, self._first_route = self._first_route, None
        if not route:
            route = router.route(request, rules, lambda it: it.is_ready and is_untried(it), tried)
        while await self._wait.until_awake(rules, route):
            rules = self._open_rules()
            route = router.route(request, rules, lambda it: it.is_ready and is_untried(it), tried)
        if not route and last_resort:
            # An endpoint's health may be out of date, and trying it costs less than refusing.
            again, self._retry_endpoint = self._retry_endpoint, None
            route = router.route(request, rules, lambda it: it is again or is_untried(it), tried)
        if not route:
            return None
        route = await self._wait.until_admitted(route, rules, is_untried)
        if not route or self._hung_up:
            return await self._next(last_resort)
        if self._most_cached is not None:
            route = structs.replace(route, most_cached=self._most_cached)
        self._deliveries[route.rule.priority] += 1
        self._recorder.counters.retries += bool(tried)
        self._attempts.append(Attempt(request, route, self._recorder))
        return self._attempts[-1]

    def _log(self, attempt: Attempt, cause: str) -> None:
        fields = {"request_id": self._request.head.request_id, "endpoint": attempt.endpoint.url}
        log.info("A try failed: %s.", cause, extra=fields)

    def _no_endpoint(self, cause: str) -> ApiError:
        message = f"No endpoint for `{self._request.model}` is up: {cause}. Try again soon."
        return ApiError(503, "no_endpoint", message, retry_after=1)
