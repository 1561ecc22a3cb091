"""Edits a request that an engine rejected, so that it can be sent there again."""

import contextlib
import re
from collections.abc import Set

from gateway.dialects import GENERIC, Cloud
from gateway.dialects.dialect import CHAT
from gateway.errors import ApiError, BadRequest, MaxTokensTooLarge
from gateway.prompt.fields import read
from gateway.proxy.cloud_body import LIMITS
from gateway.proxy.router import Route
from gateway.proxy.upstream_body import ADDED_FIELDS, HINTS
from gateway.request import ParsedRequest

MAX_REMEMBERED_CONVERSATIONS = 1000  # for each endpoint

_UNKNOWN_FIELD = ("extra", "unknown", "unrecognized", "unexpected", "not permitted", "not allowed")
_NOT_FOR_THIS_MODEL = (*_UNKNOWN_FIELD, "unsupported", "not support", "cannot both", "deprecated")
# A cloud's models differ in which of these they take. A reply without one is still what was asked.
_PREFERENCES = frozenset(
    {"temperature", "top_p", "frequency_penalty", "presence_penalty", "seed", "reasoning_effort"}
    | {"verbosity", "service_tier", "store", "metadata", "user", "safety_identifier"}
    | {"prompt_cache_key", "prompt_cache_retention", "stream_options"}
)


class RequestFixups:
    """The edits of one request at one endpoint. Each edit is tried once."""

    def __init__(self, request: ParsedRequest, route: Route) -> None:
        self._request = request
        self._rule = route.rule
        self._endpoint = route.endpoint
        exact = route.rule.upstream_model
        self.model = route.endpoint.model_name(exact or request.model, is_exact=bool(exact))
        self.omitted_fields = route.endpoint.rejected_fields
        self.api_path, *self._other_api_paths = route.endpoint.api_paths
        self._not_found: ApiError | None = None  # at the first of those paths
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
        if error.status == 404 and "model" not in words:
            return self._try_other_api_path(error)
        if error.status in (400, 422) and isinstance(self._endpoint.dialect, Cloud):
            return self._omit_for_cloud(self._endpoint.dialect, words)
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
        self._endpoint.api_paths = (self.api_path,)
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
        has_limit = not request.fields.keys().isdisjoint(LIMITS)
        return request.api.route == CHAT and has_limit and self._omit(set(LIMITS))

    def _try_other_api_path(self, error: ApiError) -> bool:
        """Raises the first path's error if the second does not exist either."""
        if self._not_found:
            raise self._not_found
        if self._other_api_paths:
            self.api_path, self._not_found = self._other_api_paths.pop(), error
        return self._not_found is not None

    def _omit_for_cloud(self, cloud: Cloud, words: str) -> bool:
        if not any(each in words for each in _NOT_FOR_THIS_MODEL):
            return False
        request, named = self._request, set(re.findall(r"\w+", words))
        sent = request.fields.keys() | ({"stream_options"} if request.stream else set())
        refused = named & sent & (_PREFERENCES | request.api.optional_fields)
        if request.api.route == CHAT and not sent.isdisjoint(LIMITS):
            refused |= named & {cloud.limit_fields[0]}  # the limit then goes by its other name
        return self._omit(refused)

    def _omit(self, names: Set[str]) -> bool:
        before = self.omitted_fields
        self.omitted_fields = before | names
        return self.omitted_fields != before

    def _use_engines_model_name(self) -> bool:
        endpoint, refused = self._endpoint, self.model
        endpoint.requires_own_model_name = len(endpoint.base_models) == 1
        self.model = endpoint.model_name(self._request.model)
        return self.model != refused

    def _omit_added_fields(self, words: str) -> bool:
        named = {name for name in ADDED_FIELDS if name in words}
        # The salt keeps tenants apart, so it goes only once nothing else can be the cause.
        named = named - self.omitted_fields - {"cache_salt"} or named
        return self._omit(named if named.isdisjoint(HINTS) else named.union(HINTS))


def _limit(request: ParsedRequest) -> int:
    """The longest reply asked for, or 0. A limit of another type is left to the engine."""
    for name in LIMITS:
        with contextlib.suppress(BadRequest):
            if limit := read(request.fields, name, int):
                return limit
    return 0
