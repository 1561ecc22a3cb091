"""An engine's load and counts, for its worker's metrics."""

from bus.presence import EngineFigures
from radix_cache import FULL, Tier
from workers.engine.engine import Engine


def engine_stats(engine: Engine) -> EngineFigures:
    scheduler, tree = engine.scheduler, engine.cache.tree
    tiers = (Tier.DEVICE, *engine.cache.copier.tiers)
    pools = {tier.name.lower(): tree.pool(FULL, tier) for tier in tiers}
    return EngineFigures(
        running_requests=len(scheduler.running),
        waiting_requests=len(scheduler.waiting),
        kv_used_tokens={tier: pool.used for tier, pool in pools.items()},
        kv_capacity_tokens={tier: pool.capacity for tier, pool in pools.items()},
        prompt_tokens=scheduler.prompt_tokens,
        cached_tokens=scheduler.cached_tokens,
        generated_tokens=scheduler.generated_tokens,
        preemptions=scheduler.preemptions,
        drafted_tokens=scheduler.drafted_tokens,
        accepted_tokens=scheduler.accepted_tokens,
    )
