"""What the gateway must know about one kind of engine, and what follows from it for users."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from msgspec import Raw

from bus.catalog import Skills, Task

CHAT = "chat/completions"
COMPLETIONS = "completions"
EMBEDDINGS = "embeddings"
RERANK = "rerank"

# What a model may be sent, its own route first. vLLM also reranks with an embedding model.
# llama.cpp would answer the other routes with an error 500, or with a vector that means nothing.
ROUTES: Mapping[Task, tuple[str, ...]] = {
    "generate": (CHAT, COMPLETIONS, EMBEDDINGS, RERANK),
    "embed": (EMBEDDINGS, RERANK),
    "rerank": (RERANK,),
}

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
    takes_session_id: bool = False  # as text
    adapt_chat: Callable[[dict[str, Raw]], None] | None = None  # edits a chat request's fields
    refuses: tuple[str, ...] = ()  # chat fields that a translated request must go without
    salted_routes: tuple[str, ...] = ()  # where it is sent `cache_salt`
    salt_is_certain: bool = True  # False: the salt is sent, and may be ignored
    reuse_off: Mapping[str, object] = field(default_factory=dict)  # for engines without a salt
    reports_reuse_in: str = ""  # a dotted path into its reply; empty: do not count on it
    report_flag: str = ""  # the flag without which it reports no reuse
    cache_flag: str = ""  # the flag without which it has no prefix cache
    omits_zero: bool = False  # once it reports reuse, a missing count is a count of 0
    has_slots: bool = False  # it caches one prompt in each slot, so any other may replace it
    prefixes_adapters: bool = False  # it serves the base model unless asked for `base:adapter`
    health_path: str = "/health"
    pool_path: str = ""  # the page that describes its KV cache; see POOL_READERS
    progress_counters: tuple[str, ...] = ()  # those in its /metrics that rise while it works

    def tenant_caveat(self, tenant_mark: str) -> str | None:
        """What keeps tenants apart, under a destination's setting. None if a salt alone does."""
        if self.takes_directive or (self.salt_is_certain and COMPLETIONS in self.salted_routes):
            return None
        if not self.salt_is_certain and tenant_mark == "auto":
            return (
                "With several tenants, each chat prompt sent over http begins with its tenant's "
                "mark. Over https there is only cache_salt: if this server ignores it, set the "
                "tenant mark to Always."
            )
        if tenant_mark == "never":
            where = " on /v1/completions" if self.salted_routes else ""
            return f"Tenants share its cache{where}, so one can find out what another has sent."
        completions = "nothing is reused" if self.reuse_off else "reuse is not reported"
        if self.salted_routes and self.salt_is_certain:
            return f"With several tenants, {completions} on /v1/completions."
        return (
            "With several tenants, each chat prompt begins with its tenant's mark, and "
            f"{completions} on /v1/completions."
        )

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
