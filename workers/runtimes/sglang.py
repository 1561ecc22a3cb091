"""`sglang serve`, with reuse reported. Its radix cache is on unless it is turned off."""

import json
from math import ceil

from workers.kv_events.subscription import publisher_config
from workers.runtimes.command import (
    NO_MEDIA_HOST,
    TEMPLATE_FILE,
    Command,
    ServerArgs,
    flags,
    parser,
)

_CONFIG = "key.yaml"  # no environment variable sets its API key


def command(server: ServerArgs) -> Command:
    options = server.options
    # A language model that reranks answers yes or no, so it must be able to generate.
    generates_scores = options.task == "rerank" and server.facts.architecture.endswith("CausalLM")
    adapters = [
        json.dumps({"lora_name": name, "lora_path": path})
        for name, path in options.lora_adapters.items()
    ]
    values: dict[str, object] = {
        "--model-path": server.model,
        "--config": _CONFIG,
        "--host": server.host,
        "--port": server.port,
        "--enable-cache-report": True,
        "--enable-metrics": True,  # by which a gateway tells a busy engine from a hung one
        "--is-embedding": server.is_pooled and not generates_scores,
        "--log-level-http": "warning",
        "--no-allow-local-media-files": True,
        "--allowed-media-domains": NO_MEDIA_HOST if server.media_urls == "none" else None,
        "--allow-private-media-hosts": server.media_urls == "any",
        "--device": "cpu" if server.on_cpu else None,
        "--dtype": options.dtype,
        "--quantization": "fp8" if options.quantization == "fp8" else None,
        "--kv-cache-dtype": "fp8_e4m3" if options.kv_dtype == "fp8" else None,
        "--max-total-tokens": options.kv_tokens,
        "--context-length": options.max_model_len,
        "--max-running-requests": options.max_running,
        "--tp-size": options.gpus and options.tensor_parallel,
        "--pp-size": options.pipeline_parallel,
        "--ep-size": options.tensor_parallel if options.expert_parallel else None,
        "--mem-fraction-static": options.memory_fraction,
        "--chat-template": options.chat_template and TEMPLATE_FILE,
        "--tool-call-parser": parser(options.tool_parser),
        "--reasoning-parser": parser(options.reasoning_parser),
        "--enable-lora": bool(adapters),
        "--lora-paths": adapters or None,
        **(_speculation(server) if server.speculates else {}),
    }
    if not server.is_pooled:
        values["--kv-events-config"] = publisher_config()
    if options.host_kv_tokens:
        each_gpu = options.host_kv_tokens * server.cache_size("sglang").token_bytes
        values |= {"--enable-hierarchical-cache": True, "--hicache-size": ceil(each_gpu / 1e9)}
    return Command(
        ["serve", *flags(values)],
        defaults={"SGLANG_USE_CPU_ENGINE": "1"} if server.on_cpu else {},
        files={_CONFIG: f'api-key: "{server.api_key}"\n', **server.template_files},
        ready_path="/ready",  # its /health generates a token
    )


def _speculation(server: ServerArgs) -> dict[str, object]:
    draft, tokens = server.options.draft_model, server.options.draft_tokens
    if draft:
        named = [name for name in ("EAGLE3", "EAGLE") if name in draft.upper()]
        algorithm = named[0] if named else "STANDALONE"
    else:
        algorithm = "NEXTN" if server.facts.has_draft_layers else "NGRAM"
    is_chain = tokens and algorithm != "NGRAM"  # SGLang takes these three together, or none
    return {
        "--speculative-algorithm": algorithm,
        "--speculative-draft-model-path": draft,
        "--speculative-num-steps": tokens if is_chain else None,
        "--speculative-eagle-topk": 1 if is_chain else None,
        "--speculative-num-draft-tokens": tokens and tokens + 1,
    }
