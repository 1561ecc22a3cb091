"""The table of clouds: providers' paid APIs, which are sent nothing that OpenAI's API lacks."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from bus.catalog import Skills
from gateway.dialects.dialect import CACHED_TOKENS, Dialect

# Options of vLLM, SGLang and llama.cpp that clients send, or that a translation adds.
_SAMPLERS = frozenset({"top_k", "min_p", "repetition_penalty"})
_ENGINE_OPTIONS = _SAMPLERS | (
    {"chat_template_kwargs", "add_generation_prompt", "continue_final_message", "cache_prompt"}
    | {"repeat_penalty", "typical_p", "min_tokens", "ignore_eos", "n_keep", "reasoning_format"}
    | {"skip_special_tokens", "separate_reasoning", "stream_reasoning", "timings_per_token"}
    | {"reasoning_content", "extra_content"}  # these two are parts of a message
)


@dataclass(frozen=True, kw_only=True)
class Cloud(Dialect):
    takes_hints: bool = False
    reports_reuse_in: str = CACHED_TOKENS
    base_url: str = ""  # as the console offers it
    url_pattern: str = "$^"  # searched for in an endpoint's host name and path
    key_header: str = ""  # empty: the key goes as a bearer token
    headers: Mapping[str, str] = field(default_factory=dict)
    drops: frozenset[str] = _ENGINE_OPTIONS  # fields that it is not sent
    ignores_response_format: bool = False
    limit_fields: tuple[str, str] = ("max_tokens", "max_completion_tokens")  # the preferred first
    needs_thought_signatures: bool = False
    counts_thinking_apart: bool = False  # only `total_tokens` includes it, though it is billed
    flags_input_with_403: bool = False  # so that status is the client's mistake

    def tenant_caveat(self, tenant_mark: str) -> str | None:
        if tenant_mark == "always":
            return "With several tenants, each chat prompt begins with its tenant's mark."
        shared = (
            "Tenants share the provider's cache, so one can find out what another has sent. "
            "To prevent that, set the tenant mark to Always."
        )
        if tenant_mark == "never":
            return shared
        return f"{shared} A server that neither its URL nor Engine names is marked already."

    def skills_caveat(self, skills: Skills) -> str | None:
        return f"{self.title} decides what it caches, whatever a key's skills say."


OTHER_CLOUD = Cloud(name="cloud", title="Another provider")
_OPENAI = Cloud(
    name="openai-cloud",
    title="OpenAI",
    owners=("openai", "system", "openai-internal"),
    base_url="https://api.openai.com/v1",
    url_pattern=r"^([\w-]+\.)?api\.openai\.com/",
    takes_strict_tools=True,
    takes_allowed_tools=True,
    limit_fields=("max_completion_tokens", "max_tokens"),  # its reasoning models refuse the second
)
CLOUDS = (
    _OPENAI,
    replace(
        _OPENAI,
        name="azure",
        title="Azure OpenAI",
        owners=(),
        base_url="https://RESOURCE.openai.azure.com/openai/v1",
        url_pattern=r"^[^/]+\.(openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)/"
        r"|/openai/deployments/",
        key_header="api-key",
        takes_allowed_tools=False,
    ),
    Cloud(
        name="gemini",
        title="Gemini",
        owners=("google",),
        base_url="https://generativelanguage.googleapis.com/v1beta/openai",
        url_pattern=r"^generativelanguage\.googleapis\.com/|/v1beta/openai/",
        drops=_ENGINE_OPTIONS - {"extra_content"}
        | {"store", "metadata", "prompt_cache_key", "prompt_cache_retention", "safety_identifier"},
        needs_thought_signatures=True,
        counts_thinking_apart=True,
    ),
    Cloud(
        name="anthropic",
        title="Anthropic",
        owners=("anthropic",),
        base_url="https://api.anthropic.com/v1",
        url_pattern=r"^api\.anthropic\.com/",
        headers={"anthropic-version": "2023-06-01"},  # its list of models needs this
        ignores_response_format=True,
        reports_reuse_in="",
    ),
    Cloud(
        name="openrouter",
        title="OpenRouter",
        owners=("openrouter",),
        base_url="https://openrouter.ai/api/v1",
        url_pattern=r"^([\w-]+\.)?openrouter\.ai/",
        takes_strict_tools=True,
        # With the added fields, a client could buy a model or a service that no rule leads to.
        drops=_ENGINE_OPTIONS - _SAMPLERS | {"models", "route", "preset", "plugins"},
        flags_input_with_403=True,
    ),
    OTHER_CLOUD,
)

_BY_OWNER = {owner: cloud for cloud in CLOUDS for owner in cloud.owners}


def cloud_at(url: str) -> Cloud | None:
    """The cloud that has this URL's host name, or whose base path it has."""
    parts = urlsplit(url)
    place = f"{parts.hostname}{parts.path}/"
    return next((cloud for cloud in CLOUDS if re.search(cloud.url_pattern, place)), None)


def cloud_of(owners: Iterable[str]) -> Cloud | None:
    """The cloud that gives these `owned_by` values in its list of models."""
    return next((_BY_OWNER[owner] for owner in owners if owner in _BY_OWNER), None)
