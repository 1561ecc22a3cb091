"""What the gateway must know about one kind of engine, and what follows from it for users."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from bus.catalog import Skills

CHAT = "chat/completions"
COMPLETIONS = "completions"
EMBEDDINGS = "embeddings"
RERANK = "rerank"

CACHED_TOKENS = "usage.prompt_tokens_details.cached_tokens"  # where OpenAI reports reuse


@dataclass(frozen=True, kw_only=True)
class Dialect:
    name: str  # a destination's `engine`
    title: str
    owners: tuple[str, ...] = ()  # its `owned_by` in /v1/models
    takes_hints: bool = True  # it tolerates `cache_prefix_id` and `enable_radix_attention`
    takes_directive: bool = False  # it acts on a CacheDirective, and so on every skills row
    takes_strict_tools: bool = False  # False: a translated request's tools go without `strict`
    takes_allowed_tools: bool = False  # False: a translated request lists only the allowed tools
    refuses: tuple[str, ...] = ()  # chat fields that a translated request must go without
    salted_routes: tuple[str, ...] = ()  # where it is sent `cache_salt`
    salt_is_certain: bool = True  # False: the salt is sent, and may be ignored
    reuse_off: Mapping[str, object] = field(default_factory=dict)  # for engines without a salt
    reports_reuse_in: str = ""  # a dotted path into its reply; empty: do not count on it
    report_flag: str = ""  # the flag without which it reports no reuse
    omits_zero: bool = False  # once it reports reuse, a missing count is a count of 0
    health_path: str = "/health"
    has_metrics: bool = False  # /metrics tells its start and its capacity, as vLLM's does

    @property
    def tenant_caveat(self) -> str | None:
        """What happens where this engine cannot keep tenants apart. None if it can."""
        if self.takes_directive:
            return None
        if not self.salted_routes:
            return (
                f"{self.title} cannot keep tenants apart: equal prefixes of different tenants "
                "share its cache. Give each tenant a destination of its own to separate them."
            )
        if not self.salt_is_certain:
            return "Tenants are kept apart only if this server acts on cache_salt."
        if COMPLETIONS not in self.salted_routes:
            return f"{self.title} keeps tenants apart for chat, but not on /v1/completions."
        return None

    def skills_caveat(self, skills: Skills) -> str | None:
        """What happens where this engine cannot honour a row of skills. None if it can."""
        if self.takes_directive:
            return None
        if skills.prefix_kv_cache and skills.radix_cache_attention:
            return f"{self.title} has no protected tier: it evicts a static prefix like any other."
        if skills.prefix_kv_cache:
            return (
                f"Requests are routed by their static prefix, but {self.title} may reuse more "
                "than that."
            )
        return None if skills.radix_cache_attention else self._reuse_off_caveat()

    def _reuse_off_caveat(self) -> str:
        if self.reuse_off or (self.salted_routes and self.salt_is_certain):
            return f"Nothing is reused, but the prompt still takes room in {self.title}'s cache."
        if self.salted_routes:
            return "Reuse is off only if this server acts on cache_salt."
        return (
            f"Requests go to the least loaded endpoint, but {self.title} cannot be told to "
            "reuse nothing."
        )
