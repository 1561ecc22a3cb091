"""`llama-server`, with one KV pool for all its slots. Its prompt cache is on by default."""

from workers.runtimes.command import Command, ServerArgs, flags

_LONGEST_POOLED_INPUT = 8192


def command(server: ServerArgs) -> Command:
    values = {
        "--model" if server.model.startswith("/") else "--hf-repo": server.model,
        "--host": server.host,
        "--port": server.port,
        "--threads": server.threads,
        "--kv-unified": True,
        "--ctx-size": server.options.kv_tokens,
        "--parallel": server.options.max_running,
        "--jinja": True,  # the model's own chat template, with tools
        "--metrics": True,  # by which a gateway tells a busy engine from a hung one
        "--no-slots": True,  # that page describes other tenants' requests
        "--no-webui": True,
    }
    if server.options.task in ("embed", "rerank"):
        values |= {
            "--embeddings" if server.options.task == "embed" else "--rerank": True,
            # An encoder refuses an input that is longer than one physical batch, 512 by default.
            "--batch-size": _LONGEST_POOLED_INPUT,
            "--ubatch-size": _LONGEST_POOLED_INPUT,
        }
    return Command(flags(values), {"LLAMA_API_KEY": server.api_key})
