"""On the real kernels, in float32, how a request is scheduled never changes its greedy reply."""

import numpy as np
import pytest

from kernels import FULL
from tests.workers.engine.bench import EVERYTHING, Bench
from tests.workers.engine.models.tiny import save_chat_model
from workers.engine.cache.plan import Plan
from workers.engine.cache.prefix_cache import PrefixCache
from workers.engine.cache.scope import Scope
from workers.engine.engine import Engine
from workers.engine.models import load_model
from workers.engine.runner import Runner
from workers.engine.scheduling.limits import Limits
from workers.engine.startup.sizing import Footprint

REPLY_TOKENS = 60
_TOKENS = np.random.default_rng(0).integers(250, size=(4, 70)).tolist()
PROMPTS = [[*_TOKENS[0][:21], *own[: 10 + 17 * n]] for n, own in enumerate(_TOKENS)]


class ModelBench(Bench):
    def __init__(self, model, tokens=1024, **limits):
        sizes = Footprint(0, model.config.slot_bytes("float32", "cpu"), model.config.window)
        slots = sizes.slots(8192) | {FULL: tokens}
        pools, self._jobs = model.new_pools(slots), []
        self.cache = PrefixCache(pools, Plan(slots, sizes.window))
        limits = Limits(**{"draft_tokens": 0} | limits)
        self.engine = Engine(Runner(model, pools), self.cache, limits)
        self.scheduler = self.engine.scheduler

    async def replies(self, prompts, scope=EVERYTHING):
        jobs = [self.submit(prompt, REPLY_TOKENS, scope) for prompt in prompts]
        await self.finish()
        return [job.reply for job in jobs]

    async def replies_alone(self, scope=EVERYTHING):
        return [reply for prompt in PROMPTS for reply in await self.replies([prompt], scope)]


@pytest.fixture(params=["llama", "gemma3", "granite"])
def model(request, tmp_path):
    folder = save_chat_model(tmp_path, request.param)
    return load_model(folder, dtype="float32", threads=1, device="cpu")


async def test_a_batch_split_prefill_preemption_and_drafts_change_no_token(model):
    alone = await ModelBench(model).replies_alone(Scope())
    assert len({tuple(reply) for reply in alone}) == len(PROMPTS)

    assert await ModelBench(model).replies(PROMPTS) == alone
    assert await ModelBench(model, prefill_tokens=7).replies(PROMPTS) == alone

    for scope in (EVERYTHING, Scope()):
        cramped = ModelBench(model, tokens=208)
        assert await cramped.replies(PROMPTS, scope) == alone
        assert cramped.scheduler.preemptions > 0

    drafting = ModelBench(model, draft_tokens=7)
    assert await drafting.replies_alone() == alone
    assert await drafting.replies_alone() == alone  # now drafted from the tree
    assert (drafting.scheduler.accepted_tokens > 0) == drafting.cache.can_rewind
