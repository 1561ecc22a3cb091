"""The table of engines. To support another, add a row."""

from collections.abc import Iterable

from gateway.dialects import ollama, tgi
from gateway.dialects.clouds import CLOUDS
from gateway.dialects.dialect import CACHED_TOKENS, CHAT, COMPLETIONS, EMBEDDINGS, RERANK, Dialect

ACE = Dialect(
    name="ace",
    title="ACE",
    owners=("ace",),
    takes_directive=True,
    progress_counters=("ace_engine_steps_total",),
    takes_allowed_tools=True,
    takes_strict_tools=True,
    reports_reuse_in=CACHED_TOKENS,
)
GENERIC = Dialect(
    name="openai",
    title="An OpenAI-compatible server",
    takes_session_id=True,
    salted_routes=(CHAT, COMPLETIONS),
    salt_is_certain=False,
    reports_reuse_in=CACHED_TOKENS,
)

_ROWS = (
    ACE,
    Dialect(
        name="vllm",
        title="vLLM",
        owners=("vllm",),
        takes_session_id=True,
        takes_strict_tools=True,
        salted_routes=(CHAT, COMPLETIONS, EMBEDDINGS, RERANK),
        reports_reuse_in=CACHED_TOKENS,
        report_flag="--enable-prompt-tokens-details",
        omits_zero=True,
        pool_path="/metrics",
        progress_counters=("vllm:prompt_tokens_total", "vllm:generation_tokens_total"),
    ),
    Dialect(
        name="sglang",
        title="SGLang",
        owners=("sglang",),
        takes_session_id=True,
        takes_strict_tools=True,
        salted_routes=(CHAT, COMPLETIONS),
        reports_reuse_in=CACHED_TOKENS,
        report_flag="--enable-cache-report",
        omits_zero=True,
        prefixes_adapters=True,
        health_path="/ready",  # its /health generates a token
        pool_path="/server_info",
        progress_counters=("sglang:realtime_tokens_total",),
    ),
    Dialect(
        name="trtllm",
        title="TensorRT-LLM",
        owners=("tensorrt_llm",),
        takes_hints=False,
        refuses=("parallel_tool_calls", "continue_final_message"),
        salted_routes=(CHAT,),
        reports_reuse_in=CACHED_TOKENS,
    ),
    Dialect(
        name="llamacpp",
        title="llama.cpp",
        owners=("llamacpp",),
        reuse_off={"cache_prompt": False},
        reports_reuse_in="timings.cache_n",
        has_slots=True,
        pool_path="/props",
        progress_counters=("llamacpp:n_decode_total",),
    ),
    Dialect(
        name="ollama",
        title="Ollama",
        owners=("library", "ollama"),
        adapt_chat=ollama.adapt_chat,
        health_path="/v1/models",
    ),
    Dialect(
        name="lmdeploy",
        title="LMDeploy",
        owners=("lmdeploy",),
        reports_reuse_in=CACHED_TOKENS,
        cache_flag="--enable-prefix-caching",
    ),
    Dialect(name="tgi", title="TGI", owners=("tgi",), adapt_chat=tgi.adapt_chat),
    GENERIC,
)

DIALECTS = {dialect.name: dialect for dialect in (*_ROWS, *CLOUDS)}
_BY_OWNER = {owner: dialect for dialect in _ROWS for owner in dialect.owners}


def detect(owners: Iterable[str]) -> Dialect:
    """The engine that gives these `owned_by` values in /v1/models."""
    return next((_BY_OWNER[owner] for owner in owners if owner in _BY_OWNER), GENERIC)
