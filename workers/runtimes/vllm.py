"""`vllm serve`, with prefix caching on and reuse reported."""

from math import ceil

from workers.kv_events.subscription import publisher_config
from workers.runtimes.command import Command, ServerArgs, flags

# On a CPU, vLLM would otherwise ask for nine tenths of the machine's memory.
_CPU_CACHE_GIB = "2"


def command(server: ServerArgs) -> Command:
    options = server.options
    values = {
        "--host": server.host,
        "--port": server.port,
        "--runner": options.task and ("generate" if options.task == "generate" else "pooling"),
        "--convert": "classify" if options.task == "rerank" else None,
        # vLLM dies on an encoder that is given this flag. Without it, vLLM caches where it can.
        "--enable-prefix-caching": options.task == "generate",
        "--enable-prompt-tokens-details": True,
        "--disable-uvicorn-access-log": True,
        "--dtype": options.dtype,
        "--max-model-len": options.max_model_len,
        "--max-num-seqs": options.max_running,
        "--tensor-parallel-size": options.gpus,
        "--gpu-memory-utilization": options.memory_fraction,
        "--enable-auto-tool-choice": bool(options.tool_parser),
        "--tool-call-parser": options.tool_parser,
        "--reasoning-parser": options.reasoning_parser,
        "--enforce-eager": options.eager,
    }
    if options.task in (None, "generate"):
        values["--kv-events-config"] = publisher_config(enable_kv_cache_events=True)
    if options.kv_tokens:
        block = 128 if server.on_cpu else 16  # vLLM's own defaults
        values |= {
            "--block-size": block,
            "--num-gpu-blocks-override": ceil(options.kv_tokens / block) + 1,  # plus a null block
            "--max-model-len": options.max_model_len or "auto",  # the longest that fits
        }
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    if server.on_cpu:
        defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"  # or each replica pins the same cores
        if not options.memory_fraction:
            defaults["VLLM_CPU_KVCACHE_SPACE"] = _CPU_CACHE_GIB
    arguments = ["serve", server.model, *flags(values)]
    return Command(arguments, {"VLLM_API_KEY": server.api_key}, defaults)
