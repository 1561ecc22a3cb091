"""The bench over a real model, in float32."""

from tests.workers.engine.bench import Bench
from workers.engine.cache.config import CacheConfig
from workers.engine.startup.sizing import Footprint


class ModelBench(Bench):
    """Tiers are sized in tokens. `slots` resizes those of the device's pools that the model has."""

    def __init__(self, model, tokens, slots, *, host=0, disk=0, config=None, **limits):
        slot_bytes, ratios = model.config.slot_bytes("float32", "cpu"), model.config.ratios
        sizes = Footprint(0, slot_bytes, model.config.window, ratios=ratios)
        device = {name: slots.get(name, count) for name, count in sizes.slots(tokens).items()}
        tiers = {"host": sizes.slots(host), "disk": sizes.slots(disk)}
        config = CacheConfig(device, sizes.window, ratios=ratios, **tiers | (config or {}))
        self._assemble(model, model.new_pools(device), config, **limits)
