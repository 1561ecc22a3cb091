"""Check that a model is supported and fits; only then fetch and load its weights."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from bus.engine import Launch
from workers.engine.cache.config import CacheConfig
from workers.engine.cache.prefix_cache import PrefixCache
from workers.engine.engine import Engine
from workers.engine.errors import StartupError
from workers.engine.models import (
    ModelConfig,
    ModelError,
    load_model,
    read_checkpoint_config,
    read_config,
)
from workers.engine.runner import ModelRunner
from workers.engine.scheduling.config import SchedulerConfig
from workers.engine.startup.identity import weights_digest
from workers.engine.startup.sizing import (
    CPU_WORKING_BYTES,
    GPU_WORKING_BYTES,
    Footprint,
    check_host_tier,
    pool_tokens,
)
from workers.engine.startup.source import ModelSource
from workers.engine.startup.status import StatusLine
from workers.engine.text.vocabulary import Vocabulary, read_vocabulary
from workers.machine.memory import available_host_bytes


def load_engine(
    launch: Launch, folder: Path, source: ModelSource, status: StatusLine, peer_token: str
) -> tuple[Engine, Vocabulary]:
    """Loads the engine. An unsupported architecture is reported before any other problem."""
    options = launch.placement.options
    scheduler_config = SchedulerConfig.of(launch.device, speculation=options.speculation)
    try:
        config = read_config(folder)
        cache_config = _cache_config(launch, config, scheduler_config)
        vocabulary = read_vocabulary(folder)
        source.fetch_weights()
        status.report("loading", launch.placement.model)
        checkpoint_config = read_checkpoint_config(folder)
        if checkpoint_config != config:  # an untied head takes memory that the cache counted on
            cache_config = _cache_config(launch, checkpoint_config, scheduler_config)
        with ThreadPoolExecutor(1) as beside:
            digest = beside.submit(weights_digest, folder)
            model = load_model(
                folder,
                dtype=options.dtype,
                quantization=options.quantization,
                kv_dtype=options.kv_dtype,
                threads=launch.threads,
                device=launch.device,
            )
            pools = model.new_pools(cache_config.device)
        cache_config = replace(
            cache_config, identity=f"{digest.result()} {model.kv_format}", peer_token=peer_token
        )
        return Engine(
            ModelRunner(model, pools), PrefixCache(pools, cache_config), scheduler_config
        ), vocabulary
    except ModelError as error:
        raise StartupError(str(error)) from error
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise StartupError(
            "Memory ran out while loading the model; lower --kv-tokens or --host-kv-tokens."
        ) from error


def _cache_config(
    launch: Launch, config: ModelConfig, scheduler_config: SchedulerConfig
) -> CacheConfig:
    options, device = launch.placement.options, launch.device
    available, on_cpu = _available_bytes(device), device == "cpu"
    dtype = config.safe_dtype(options.dtype, device)
    model = Footprint(
        config.weight_bytes(dtype, options.quantization, device, options.kv_dtype),
        config.slot_bytes(dtype, device, options.kv_dtype),
        config.window,
        scheduler_config.max_prefill_tokens,
        CPU_WORKING_BYTES if on_cpu else GPU_WORKING_BYTES,
        config.ratios,
    )
    tokens = pool_tokens(model, options, available, launch.neighbours, on_cpu=on_cpu)
    host_left = available - model.total_bytes(tokens) if on_cpu else available_host_bytes()
    check_host_tier(model, options.host_kv_tokens, host_left)
    return CacheConfig(
        device=model.slots(tokens),
        window=config.window,
        ratios=config.ratios,
        step_tokens=scheduler_config.max_prefill_tokens,
        host=model.slots(options.host_kv_tokens),
        disk=model.slots(options.disk_kv_tokens),
        folder=Path(launch.kv_folder) if launch.kv_folder else None,
        eviction=options.eviction,
        pinned_share=options.pinned_share,
        protected_share=options.protected_share,
    )


def _available_bytes(device: str) -> int:
    if device == "cpu":
        return available_host_bytes()
    try:
        return torch.cuda.mem_get_info(device)[0]
    except (AssertionError, RuntimeError, ValueError) as error:
        raise StartupError(f"The device {device} cannot be used ({error}); try cpu.") from error
