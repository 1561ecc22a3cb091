"""Edits a request that an engine rejected, so that it can be sent there again."""

import contextlib
from collections.abc import Set

from gateway.dialects import GENERIC
from gateway.dialects.dialect import CHAT
from gateway.errors import ApiError, BadRequest, MaxTokensTooLarge
from gateway.prompt.fields import read
from gateway.proxy.router import Route
from gateway.proxy.upstream_body import ADDED_FIELDS, HINTS
from gateway.request import ParsedRequest

MAX_REMEMBERED_CONVERSATIONS = 1000  # for each endpoint

_LIMITS = ("max_completion_tokens", "max_tokens")  # an engine obeys the first that is set
_UNKNOWN_FIELD = ("extra", "unknown", "unrecognized", "unexpected", "not permitted", "not allowed")


class RequestFixups:
    """The edits of one request at one endpoint. Each edit is tried once."""

    def __init__(self, request: ParsedRequest, route: Route) -> None:
        self._request = request
        self._rule = route.rule
        self._endpoint = route.endpoint
        self.model = route.rule.upstream_model or route.endpoint.model_name(request.model)
        self.omitted_fields = route.endpoint.rejected_fields
        if self._limit_cannot_fit():
            self._omit_limits()

    def apply(self, error: ApiError) -> bool:
        """Whether the request has changed, and should be sent again."""
        request, words = self._request, error.message.lower()
        if isinstance(error, MaxTokensTooLarge):
            self._remember_oversized_limit()
            return self._omit_limits()
        if error.status == 404 and "model" in words and not self._rule.upstream_model:
            return self._use_engines_model_name()
        if error.status == 400 and "does not support thinking" in words:
            return self._omit({"reasoning_effort", "reasoning"})  # other engines ignore an effort
        if error.status not in (400, 422) or not any(each in words for each in _UNKNOWN_FIELD):
            return False
        optional = request.api.optional_fields
        if any(name in words for name in optional - self.omitted_fields):
            return self._omit(optional)
        return self._endpoint.dialect is GENERIC and self._omit_added_fields(words)

    def remember(self) -> None:
        """Call it once the edits have worked: a client's own mistake can name our fields too."""
        if self.omitted_fields and self._request.stream_options.keys() <= {"include_usage"}:
            self._endpoint.rejected_fields = self.omitted_fields.intersection(ADDED_FIELDS)

    def _limit_cannot_fit(self) -> bool:
        """Agents send one large limit on every turn, and each turn should reach the engine once."""
        request, endpoint, limit = self._request, self._endpoint, _limit(self._request)
        if not limit:
            return False
        refused_total = endpoint.oversized_limits.get(request.conversation)
        if refused_total and limit + request.prompt.tokens >= refused_total:
            return True
        window = endpoint.window_of(self.model)
        # The prompt's length is an estimate, so only half of it is counted.
        return window is not None and limit + min(request.prompt.tokens, window) // 2 >= window

    def _remember_oversized_limit(self) -> None:
        request, totals = self._request, self._endpoint.oversized_limits
        totals[request.conversation] = _limit(request) + request.prompt.tokens
        if len(totals) > MAX_REMEMBERED_CONVERSATIONS:
            del totals[next(iter(totals))]

    def _omit_limits(self) -> bool:
        """Without a limit, a chat reply may take whatever room the prompt leaves."""
        request = self._request
        return request.api.route == CHAT and self._omit(request.fields.keys() & _LIMITS)

    def _omit(self, names: Set[str]) -> bool:
        before = self.omitted_fields
        self.omitted_fields = before | names
        return self.omitted_fields != before

    def _use_engines_model_name(self) -> bool:
        endpoint, refused = self._endpoint, self.model
        endpoint.requires_own_model_name = len(endpoint.models) == 1
        self.model = endpoint.model_name(self._request.model)
        return self.model != refused

    def _omit_added_fields(self, words: str) -> bool:
        named = {name for name in ADDED_FIELDS if name in words}
        # The salt keeps tenants apart, so it goes only once nothing else can be the cause.
        named = named - self.omitted_fields - {"cache_salt"} or named
        return self._omit(named if named.isdisjoint(HINTS) else named.union(HINTS))


def _limit(request: ParsedRequest) -> int:
    """The longest reply asked for, or 0. A limit of another type is left to the engine."""
    for name in _LIMITS:
        with contextlib.suppress(BadRequest):
            if limit := read(request.fields, name, int):
                return limit
    return 0
