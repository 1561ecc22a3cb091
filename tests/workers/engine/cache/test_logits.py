"""On real models of each kind, every way to a cached prefix gives the logits of a cold prompt."""

import numpy as np
import pytest
import torch

from tests.workers.engine.bench import EVERYTHING, Bench
from tests.workers.engine.cache.parts import scope, served, tiers_of
from tests.workers.engine.models.tiny import save_chat_model
from workers.engine.cache.plan import Plan
from workers.engine.cache.prefix_cache import PrefixCache
from workers.engine.cache.scope import Scope
from workers.engine.engine import Engine
from workers.engine.models import load_model
from workers.engine.runner import Runner
from workers.engine.scheduling.limits import Limits
from workers.engine.startup.identity import weights_digest
from workers.engine.startup.sizing import Footprint

PROMPT, OTHER = np.random.default_rng(0).integers(250, size=(2, 203)).tolist()
STATIC = scope(protect=101)


class RealBench(Bench):
    def __init__(self, model, folder=None, host=0, disk=0):
        sizes = Footprint(0, model.config.slot_bytes("float32", "cpu"), model.config.window)
        device = sizes.slots(256) | ({"state": 4} if "state" in sizes.slot_bytes else {})
        plan = Plan(
            device, sizes.window, 64, sizes.slots(host), sizes.slots(disk), folder, "", "lru"
        )
        pools = model.new_pools(device)
        self.config, self._model, self._jobs = model.config, model, []
        self.cache = PrefixCache(pools, plan)
        self.engine = Engine(Runner(self, pools), self.cache, Limits(64, draft_tokens=0))
        self.scheduler = self.engine.scheduler

    def forward(self, chunks, pools):
        logits = self._model.forward(chunks, pools)
        self._logits += logits.clone()
        return logits

    async def logits(self, prompt, scope=EVERYTHING):
        """The tokens reused, and the logits of three tokens."""
        self._logits = []
        job = self.submit(prompt, 3, scope)
        await self.finish()
        return job.cached, torch.stack(self._logits)


@pytest.fixture(scope="module", params=["llama", "gemma3", "mistral", "granite"])
def model(request, tmp_path_factory):
    folder = save_chat_model(tmp_path_factory.mktemp(request.param), request.param)
    return load_model(folder, dtype="float32", threads=1, device="cpu")


async def test_cached_and_cold_logits_agree(model, new_bench, tmp_path):
    cold = new_bench(model, kind=RealBench)
    questions = iter(range(250, 256))

    async def agrees(bench, head, scope=EVERYTHING):
        prompt = [*PROMPT[:head], next(questions), 7]
        cached, logits = await bench.logits(prompt, scope)
        torch.testing.assert_close(
            logits, (await cold.logits(prompt, Scope()))[1], atol=1e-4, rtol=0
        )
        assert cached == head

    async def demoted(tier):
        bench = new_bench(model, tmp_path, kind=RealBench, **{tier: 2048})
        await bench.logits(PROMPT, STATIC)
        for other in ("b:b", "c:c"):
            await bench.logits([*OTHER, *OTHER[:45]], scope(namespace=other))
        assert tiers_of(bench) == {tier}
        return bench

    warm = new_bench(model, kind=RealBench)
    await warm.logits(PROMPT, STATIC)
    async with served(warm) as url:
        await agrees(new_bench(model, kind=RealBench), 203, scope(pull_from=url))
    await agrees(warm, 203)
    await agrees(await demoted("host"), 203)
    await agrees(on_disk := await demoted("disk"), 203)
    await on_disk.cache.close(60)
    await agrees(restarted := new_bench(model, tmp_path, kind=RealBench, disk=2048), 203)
    await agrees(restarted, 101)


def test_one_byte_of_the_weights_changes_their_identity(tmp_path):
    weights = save_chat_model(tmp_path) / "model.safetensors"
    before, data = weights_digest(tmp_path), bytearray(weights.read_bytes())
    data[len(data) // 2] ^= 1
    weights.write_bytes(data)
    assert weights_digest(tmp_path) != before
