"""`sglang serve`, with reuse reported. Its radix cache is on unless it is turned off."""

from workers.runtimes.command import Command, Start, flags

_CONFIG = "key.yaml"  # no environment variable sets its API key


def command(start: Start) -> Command:
    options = start.options
    values = {
        "--model-path": start.model,
        "--config": _CONFIG,
        "--host": start.host,
        "--port": start.port,
        "--enable-cache-report": True,
        "--log-level-http": "warning",
        "--device": "cpu" if start.on_cpu else None,
        "--dtype": options.dtype,
        "--max-total-tokens": options.kv_tokens,
        "--context-length": options.max_model_len,
        "--max-running-requests": options.max_running,
        "--tp-size": options.gpus,
        "--mem-fraction-static": options.memory_fraction,
        "--tool-call-parser": options.tool_parser,
        "--reasoning-parser": options.reasoning_parser,
    }
    return Command(
        ["serve", *flags(values)],
        defaults={"SGLANG_USE_CPU_ENGINE": "1"} if start.on_cpu else {},
        files={_CONFIG: f'api-key: "{start.api_key}"\n'},
    )
