"""On real models of each kind, every way to a cached prefix gives the logits of a cold prompt."""

import numpy as np
import pytest
import torch

from radix_cache import STATE
from tests.workers.engine.bench import EVERYTHING
from tests.workers.engine.cache.parts import reuse, served, tiers_of
from tests.workers.engine.model_bench import ModelBench
from tests.workers.engine.models.tiny import FAMILIES, save_chat_model
from workers.engine.cache.reuse_limits import ReuseLimits
from workers.engine.models import load_model
from workers.engine.startup.identity import weights_digest

PROMPT, OTHER = np.random.default_rng(0).integers(250, size=(2, 203)).tolist()
LIKE_LLAMA = ("qwen2", "qwen3", "granite3")
STATIC = reuse(protect=101)


class Recorded:
    """A model that keeps the logits it gives."""

    def __init__(self, model):
        self.config, self.new_pools, self._forward = model.config, model.new_pools, model.forward
        self.logits = []

    def forward(self, chunks, pools):
        logits = self._forward(chunks, pools)
        self.logits += logits.clone()
        return logits


class LogitsBench(ModelBench):
    def __init__(self, model, folder=None, **tiers):
        config = {"step_tokens": 64, "folder": folder, "eviction": "lru"}
        super().__init__(
            Recorded(model), 256, {STATE: 4}, config=config, max_prefill_tokens=64, **tiers
        )

    async def logits(self, prompt, reuse=EVERYTHING):
        """The tokens reused, and the logits of three tokens."""
        self.model.logits.clear()
        job = self.submit(prompt, 3, reuse)
        await self.finish()
        return job.cached, torch.stack(self.model.logits)


@pytest.fixture(
    scope="module",
    params=[*(name for name in FAMILIES if name not in LIKE_LLAMA), "llama fp8", "gemma3 fp8"],
)
def model(request, tmp_path_factory):
    family, _, kv_dtype = request.param.partition(" ")
    folder = save_chat_model(tmp_path_factory.mktemp(family), family)
    return load_model(folder, dtype="float32", kv_dtype=kv_dtype or "auto", threads=1, device="cpu")


async def test_cached_and_cold_logits_agree(model, new_bench, tmp_path):
    cold = new_bench(model, kind=LogitsBench)
    # Another order of additions may round a key to its neighbour in FP8.
    tolerance = 1e-2 if "fp8" in model.kv_format else 1e-4
    questions = iter(range(250, 256))

    async def agrees(bench, head, reuse=EVERYTHING):
        prompt = [*PROMPT[:head], next(questions), 7]
        cached, logits = await bench.logits(prompt, reuse)
        torch.testing.assert_close(
            logits, (await cold.logits(prompt, ReuseLimits()))[1], atol=tolerance, rtol=0
        )
        assert cached == head

    async def demoted(tier):
        bench = new_bench(model, tmp_path, kind=LogitsBench, **{tier: 2048})
        await bench.logits(PROMPT, STATIC)
        for other in ("b:b", "c:c"):
            await bench.logits([*OTHER, *OTHER[:45]], reuse(namespace=other))
        assert tiers_of(bench) == {tier}
        return bench

    warm = new_bench(model, kind=LogitsBench)
    await warm.logits(PROMPT, STATIC)
    async with served(warm) as url:
        await agrees(new_bench(model, kind=LogitsBench), 203, reuse(pull_from=url))
    await agrees(warm, 203)
    await agrees(await demoted("host"), 203)
    await agrees(on_disk := await demoted("disk"), 203)
    await on_disk.cache.close(60)
    await agrees(restarted := new_bench(model, tmp_path, kind=LogitsBench, disk=2048), 203)
    await agrees(restarted, 101)


def test_one_byte_of_the_weights_changes_their_identity(tmp_path):
    weights = save_chat_model(tmp_path) / "model.safetensors"
    before, data = weights_digest(tmp_path), bytearray(weights.read_bytes())
    data[len(data) // 2] ^= 1
    weights.write_bytes(data)
    assert weights_digest(tmp_path) != before
