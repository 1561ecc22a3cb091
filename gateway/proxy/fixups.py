"""Edits a request that an engine rejected, so that it can be sent there again."""

from collections.abc import Set

from gateway.dialects import GENERIC
from gateway.dialects.dialect import CHAT
from gateway.errors import ApiError, MaxTokensTooLarge
from gateway.proxy.router import Route
from gateway.proxy.upstream_body import ADDED_FIELDS, HINTS
from gateway.request import ParsedRequest

_UNKNOWN_FIELD = ("extra", "unknown", "unrecognized", "unexpected", "not permitted", "not allowed")


class RequestFixups:
    """The edits of one request at one endpoint. Each edit is tried once."""

    def __init__(self, request: ParsedRequest, route: Route) -> None:
        self._request = request
        self._rule = route.rule
        self._endpoint = route.endpoint
        self.model = route.rule.upstream_model or route.endpoint.model_name(request.model)
        self.omitted_fields = route.endpoint.rejected_fields

    def apply(self, error: ApiError) -> bool:
        """Whether the request has changed, and should be sent again."""
        request, words = self._request, error.message.lower()
        if isinstance(error, MaxTokensTooLarge):
            # Without a limit, a chat reply may take whatever room the prompt leaves.
            limits = {"max_tokens", "max_completion_tokens"} & request.fields.keys()
            return request.api.route == CHAT and self._omit(limits)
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
