"""`sglang serve`, with reuse reported. Its radix cache is on unless it is turned off."""

from workers.kv_events.subscription import publisher_config
from workers.runtimes.command import Command, ServerArgs, flags

_CONFIG = "key.yaml"  # no environment variable sets its API key


def command(server: ServerArgs) -> Command:
    options = server.options
    values = {
        "--model-path": server.model,
        "--config": _CONFIG,
        "--host": server.host,
        "--port": server.port,
        "--enable-cache-report": True,
        "--is-embedding": options.task in ("embed", "rerank"),
        "--log-level-http": "warning",
        "--device": "cpu" if server.on_cpu else None,
        "--dtype": options.dtype,
        "--max-total-tokens": options.kv_tokens,
        "--context-length": options.max_model_len,
        "--max-running-requests": options.max_running,
        "--tp-size": options.gpus,
        "--mem-fraction-static": options.memory_fraction,
        "--tool-call-parser": options.tool_parser,
        "--reasoning-parser": options.reasoning_parser,
    }
    if options.task in (None, "generate"):
        values["--kv-events-config"] = publisher_config()
    return Command(
        ["serve", *flags(values)],
        defaults={"SGLANG_USE_CPU_ENGINE": "1"} if server.on_cpu else {},
        files={_CONFIG: f'api-key: "{server.api_key}"\n'},
    )
