"""`vllm serve`, with prefix caching on and reuse reported."""

import json
from math import ceil

from bus.runtimes import VLLM_CPU_CACHE_GIB
from workers.kv_events.subscription import publisher_config
from workers.runtimes.command import (
    NO_MEDIA_HOST,
    TEMPLATE_FILE,
    Command,
    ServerArgs,
    flags,
    parser,
)

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM takes
_UNKNOWN_LORA_RANK = 64
_ADAPTERS_IN_A_STEP = 8
# Qwen's rerankers are language models, whose score is the odds of one token against another.
_QWEN_RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}


def command(server: ServerArgs) -> Command:
    options = server.options
    values: dict[str, object] = {
        "--host": server.host,
        "--port": server.port,
        "--enable-prompt-tokens-details": True,
        "--disable-uvicorn-access-log": True,
        "--allowed-media-domains": NO_MEDIA_HOST if server.media_urls == "none" else None,
        "--dtype": options.dtype,
        "--quantization": "fp8" if options.quantization == "fp8" else None,
        # `auto` is the model's window, or else the longest that the cache holds.
        "--max-model-len": options.max_model_len or (None if server.is_pooled else "auto"),
        "--max-num-seqs": options.max_running,
        "--tensor-parallel-size": options.gpus and options.tensor_parallel,
        "--pipeline-parallel-size": options.pipeline_parallel,
        "--enable-expert-parallel": options.expert_parallel,
        "--gpu-memory-utilization": options.memory_fraction,
        "--chat-template": options.chat_template and TEMPLATE_FILE,
        "--enable-auto-tool-choice": bool(parser(options.tool_parser)),
        "--tool-call-parser": parser(options.tool_parser),
        "--reasoning-parser": parser(options.reasoning_parser),
        "--enforce-eager": options.eager,
        "--speculative-config": _speculation(server) if server.speculates else None,
        **_task(server),
        **_cache(server),
        **_adapters(server),
    }
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    if server.media_urls != "any":  # the gateway has checked only the first address
        defaults["VLLM_MEDIA_URL_ALLOW_REDIRECTS"] = "0"
    if server.on_cpu:
        defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"  # or each replica pins the same cores
        if not options.memory_fraction and "--kv-cache-memory-bytes" not in values:
            defaults["VLLM_CPU_KVCACHE_SPACE"] = str(VLLM_CPU_CACHE_GIB)
    arguments = ["serve", server.model, *flags(values)]
    return Command(arguments, {"VLLM_API_KEY": server.api_key}, defaults, server.template_files)


def _task(server: ServerArgs) -> dict[str, object]:
    task = server.options.task
    is_qwen_reranker = task == "rerank" and server.facts.architecture == "Qwen3ForCausalLM"
    return {
        "--runner": task and ("pooling" if server.is_pooled else "generate"),
        "--convert": "classify" if task == "rerank" else None,
        "--hf-overrides": json.dumps(_QWEN_RERANKER) if is_qwen_reranker else None,
        # vLLM dies on an encoder that is given this flag. Without it, vLLM caches where it can.
        "--enable-prefix-caching": task == "generate",
    }


def _cache(server: ServerArgs) -> dict[str, object]:
    options, size = server.options, server.cache_size("vllm")
    values: dict[str, object] = {"--kv-cache-dtype": "fp8" if options.kv_dtype == "fp8" else None}
    if not server.is_pooled:
        values["--kv-events-config"] = publisher_config(enable_kv_cache_events=True)
    if options.kv_tokens and size.is_uniform:
        block = 128 if server.on_cpu else 16  # vLLM's own defaults
        values["--block-size"] = block
        values["--num-gpu-blocks-override"] = ceil(options.kv_tokens / block) + 1  # a null block
    elif options.kv_tokens:  # a hybrid's block covers only some layers, and vLLM sets its length
        values["--kv-cache-memory-bytes"] = size.pool_bytes(options.kv_tokens)
    if options.host_kv_tokens:
        offloading = {
            "cpu_bytes_to_use": ceil(
                options.host_kv_tokens * size.token_bytes * (options.gpus or 1)
            ),
            "self_describing_kv_events": True,
        }
        connector = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
        values["--kv-transfer-config"] = json.dumps(
            connector | {"kv_connector_extra_config": offloading}
        )
    return values


def _adapters(server: ServerArgs) -> dict[str, object]:
    adapters, rank = server.options.lora_adapters, server.facts.lora_rank or _UNKNOWN_LORA_RANK
    if not adapters:
        return {}
    return {
        "--enable-lora": True,
        "--max-loras": min(len(adapters), _ADAPTERS_IN_A_STEP),
        "--max-lora-rank": next((each for each in _LORA_RANKS if each >= rank), rank),
        "--lora-modules": [json.dumps({"name": n, "path": path}) for n, path in adapters.items()],
    }


def _speculation(server: ServerArgs) -> str:
    """vLLM tells an EAGLE head from a small model by the draft's own config."""
    options = server.options
    if options.draft_model:
        method, tokens = {"model": options.draft_model}, 3
    elif server.facts.has_draft_layers:
        method, tokens = {"method": "mtp"}, 1
    else:
        method, tokens = {"method": "ngram"}, 3
    return json.dumps({**method, "num_speculative_tokens": options.draft_tokens or tokens})
