"""Check that a model is supported and fits; only then fetch and load its weights."""

from pathlib import Path

import torch

from bus.engine import Launch
from workers.engine.cache.plan import Plan
from workers.engine.cache.prefix_cache import PrefixCache
from workers.engine.engine import Engine
from workers.engine.errors import StartupError
from workers.engine.models import PAGE_TOKENS, ModelError, load_model, read_config
from workers.engine.runner import Runner
from workers.engine.scheduling.limits import Limits
from workers.engine.startup.memory import Footprint, available_host_bytes, pool_tokens
from workers.engine.startup.source import ModelSource
from workers.engine.startup.status import StatusLine
from workers.engine.text.vocabulary import Vocabulary, read_vocabulary


def load_engine(
    launch: Launch, folder: Path, source: ModelSource, status: StatusLine
) -> tuple[Engine, Vocabulary]:
    """The architecture is checked first: no tokenizer or template could make up for it."""
    dtype = launch.placement.options.dtype
    try:
        pages = _pool_pages(launch, folder)
        vocabulary = read_vocabulary(folder)
        source.fetch_weights()
        status.report("loading", launch.placement.model)
        model = load_model(folder, dtype=dtype, threads=launch.threads, device=launch.device)
        limits = Limits.of(launch.device, speculation=launch.placement.options.speculation)
        plan = Plan({"full": pages * PAGE_TOKENS})
        pools = model.new_pools(dict(plan.device))
        return Engine(Runner(model, pools), PrefixCache(pools, plan), limits), vocabulary
    except ModelError as error:
        raise StartupError(str(error)) from error
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise StartupError("Memory ran out while loading the model; lower --kv-tokens.") from error


def _pool_pages(launch: Launch, folder: Path) -> int:
    options, device = launch.placement.options, launch.device
    if options.kv_tokens is not None and options.kv_tokens < PAGE_TOKENS:
        raise StartupError(f"--kv-tokens must be at least {PAGE_TOKENS}, not {options.kv_tokens}.")
    config = read_config(folder)
    available = _available_bytes(device)
    footprint = Footprint(
        config.weight_bytes(options.dtype, options.quantization, device),
        config.slot_bytes(options.dtype, device)["full"],
    )
    tokens = pool_tokens(
        footprint, options.kv_tokens, available, launch.neighbours, on_cpu=device == "cpu"
    )
    return tokens // PAGE_TOKENS


def _available_bytes(device: str) -> int:
    if device == "cpu":
        return available_host_bytes()
    try:
        return torch.cuda.mem_get_info(device)[0]
    except (AssertionError, RuntimeError, ValueError) as error:
        raise StartupError(f"The device {device} cannot be used ({error}); try cpu.") from error
