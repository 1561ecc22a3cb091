"""Check that a model is supported and fits; only then fetch and load its weights."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from bus.engine import Launch
from workers.engine.cache.plan import Plan
from workers.engine.cache.prefix_cache import PrefixCache
from workers.engine.engine import Engine
from workers.engine.errors import StartupError
from workers.engine.models import ModelError, load_model, read_config
from workers.engine.runner import Runner
from workers.engine.scheduling.limits import Limits
from workers.engine.startup.identity import weights_digest
from workers.engine.startup.memory import available_host_bytes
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


def load_engine(
    launch: Launch, folder: Path, source: ModelSource, status: StatusLine, peer_token: str
) -> tuple[Engine, Vocabulary]:
    """The architecture is checked first: no tokenizer or template could make up for it."""
    options = launch.placement.options
    limits = Limits.of(launch.device, speculation=options.speculation)
    try:
        plan = _plan(launch, folder, limits)
        vocabulary = read_vocabulary(folder)
        source.fetch_weights()
        status.report("loading", launch.placement.model)
        with ThreadPoolExecutor(1) as beside:
            digest = beside.submit(weights_digest, folder)
            model = load_model(
                folder,
                dtype=options.dtype,
                quantization=options.quantization,
                threads=launch.threads,
                device=launch.device,
            )
            pools = model.new_pools(plan.device)
        plan = replace(plan, identity=f"{digest.result()} {model.kv_format}", peer_token=peer_token)
        return Engine(Runner(model, pools), PrefixCache(pools, plan), limits), vocabulary
    except ModelError as error:
        raise StartupError(str(error)) from error
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise StartupError(
            "Memory ran out while loading the model; lower --kv-tokens or --host-kv-tokens."
        ) from error


def _plan(launch: Launch, folder: Path, limits: Limits) -> Plan:
    options, device = launch.placement.options, launch.device
    config = read_config(folder)
    available, on_cpu = _available_bytes(device), device == "cpu"
    model = Footprint(
        config.weight_bytes(options.dtype, options.quantization, device),
        config.slot_bytes(options.dtype, device),
        config.window,
        limits.prefill_tokens,
        CPU_WORKING_BYTES if on_cpu else GPU_WORKING_BYTES,
    )
    tokens = pool_tokens(model, options, available, launch.neighbours, on_cpu=on_cpu)
    host_left = available - model.total_bytes(tokens) if on_cpu else available_host_bytes()
    check_host_tier(model, options.host_kv_tokens, host_left)
    return Plan(
        device=model.slots(tokens),
        window=config.window,
        step_tokens=limits.prefill_tokens,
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
