"""`llama-server`, with one KV pool for all its slots. Its prompt cache is on by default."""

from math import ceil

from workers.runtimes.command import TEMPLATE_FILE, Command, ServerArgs, flags

_LONGEST_POOLED_INPUT = 8192


def command(server: ServerArgs) -> Command:
    options = server.options
    cache_type = "q8_0" if options.kv_dtype == "fp8" else None  # its only 8-bit cache
    host_bytes = options.host_kv_tokens * server.cache_size("llamacpp").token_bytes
    values: dict[str, object] = {
        "--model" if server.model.startswith("/") else "--hf-repo": server.model,
        "--host": server.host,
        "--port": server.port,
        "--threads": server.threads,
        "--kv-unified": True,
        "--ctx-size": options.kv_tokens,
        "--cache-type-k": cache_type,
        "--cache-type-v": cache_type,
        "--cache-ram": ceil(host_bytes / 2**20) or None,
        "--parallel": options.max_running,
        "--split-mode": "layer" if (options.gpus or 1) > 1 else None,
        "--jinja": True,  # the model's own chat template, with tools
        "--chat-template-file": options.chat_template and TEMPLATE_FILE,
        "--metrics": True,  # by which a gateway tells a busy engine from a hung one
        "--no-slots": True,  # that page describes other tenants' requests
        "--no-webui": True,
        **(_speculation(server) if server.speculates else {}),
    }
    if server.is_pooled:
        # An encoder refuses an input that is longer than one physical batch, 512 by default.
        batch = min(server.facts.max_model_len or _LONGEST_POOLED_INPUT, _LONGEST_POOLED_INPUT)
        task = "--embeddings" if options.task == "embed" else "--rerank"
        values |= {task: True, "--batch-size": batch, "--ubatch-size": batch}
    return Command(flags(values), {"LLAMA_API_KEY": server.api_key}, files=server.template_files)


def _speculation(server: ServerArgs) -> dict[str, object]:
    draft, tokens = server.options.draft_model, server.options.draft_tokens
    if draft:
        source = "--spec-draft-model" if draft.startswith("/") else "--spec-draft-hf"
        return {"--spec-type": "draft-simple", source: draft, "--spec-draft-n-max": tokens}
    if server.facts.has_draft_layers:
        return {"--spec-type": "draft-mtp", "--spec-draft-n-max": tokens}
    return {"--spec-type": "ngram-simple", "--spec-ngram-simple-size-m": tokens}
