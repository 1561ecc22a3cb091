"""Changes what an engine objected to, where that is the gateway's to change."""

from collections.abc import Set

from bus.catalog import Rule
from gateway.dialects import GENERIC
from gateway.dialects.dialect import CHAT
from gateway.endpoints.endpoint import Endpoint
from gateway.errors import ApiError, MaxTokensTooLarge
from gateway.proxy.upstream_body import ADDED_FIELDS, HINTS
from gateway.request import ParsedRequest

_UNKNOWN_FIELD = ("extra", "unknown", "unrecognized", "unexpected", "not permitted", "not allowed")


class RequestFixups:
    """Those of one request at one endpoint. None is made twice."""

    def __init__(self, job: ParsedRequest, rule: Rule, endpoint: Endpoint) -> None:
        self._job = job
        self._rule = rule
        self._endpoint = endpoint
        self.model = rule.upstream_model or endpoint.model_name(job.model)
        self.omitted_fields = endpoint.rejected_fields  # of ADDED_FIELDS

    def mend(self, error: ApiError) -> bool:
        """Whether the request has changed, and should be sent again."""
        job, words = self._job, error.message.lower()
        if isinstance(error, MaxTokensTooLarge):
            # Without a limit, a chat reply may take whatever room the prompt leaves.
            return self._drop({"max_tokens", "max_completion_tokens"}) and job.route == CHAT
        if error.status == 404 and "model" in words and not self._rule.upstream_model:
            return self._use_its_own_name()
        if error.status not in (400, 422) or not any(each in words for each in _UNKNOWN_FIELD):
            return False
        if any(name in words for name in job.optional_fields & job.fields.keys()):
            return self._drop(job.optional_fields)
        return self._endpoint.dialect is GENERIC and self._leave_out_ours(words)

    def keep(self) -> None:
        """For when the mends have worked: a client's own mistake can name our fields too."""
        if self.omitted_fields and self._job.stream_options.keys() <= {"include_usage"}:
            self._endpoint.rejected_fields = self.omitted_fields

    def _drop(self, names: Set[str]) -> bool:
        before = self._job.fields
        self._job.fields = {name: value for name, value in before.items() if name not in names}
        return len(self._job.fields) < len(before)

    def _use_its_own_name(self) -> bool:
        endpoint, refused = self._endpoint, self.model
        endpoint.requires_own_model_name = len(endpoint.models) == 1
        self.model = endpoint.model_name(self._job.model)
        return self.model != refused

    def _leave_out_ours(self, words: str) -> bool:
        before, named = self.omitted_fields, {name for name in ADDED_FIELDS if name in words}
        # The salt keeps tenants apart, so it goes only once nothing else can be the cause.
        named = named - before - {"cache_salt"} or named
        self.omitted_fields = before.union(named, () if named.isdisjoint(HINTS) else HINTS)
        return self.omitted_fields != before
