"""`llama-server`, with one KV pool for all its slots. Its prompt cache is on by default."""

from workers.runtimes.command import Command, Start, flags


def command(start: Start) -> Command:
    values = {
        "--model" if start.model.startswith("/") else "--hf-repo": start.model,
        "--host": start.host,
        "--port": start.port,
        "--threads": start.threads,
        "--kv-unified": True,
        "--ctx-size": start.options.kv_tokens,
        "--parallel": start.options.max_running,
        "--jinja": True,  # the model's own chat template, with tools
        "--no-slots": True,  # that page describes other tenants' requests
        "--no-webui": True,
    }
    return Command(flags(values), {"LLAMA_API_KEY": start.api_key})
