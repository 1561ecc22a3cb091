"""On the real kernels, in float32, how a request is scheduled never changes its greedy reply."""

import numpy as np
import pytest

from ace_kernels import FULL
from tests.workers.engine.bench import EVERYTHING
from tests.workers.engine.model_bench import ModelBench
from tests.workers.engine.models.tiny import save_chat_model
from workers.engine.cache.reuse_limits import ReuseLimits
from workers.engine.models import load_model

REPLY_TOKENS = 60
_TOKENS = np.random.default_rng(0).integers(250, size=(4, 70)).tolist()
PROMPTS = [[*_TOKENS[0][:21], *own[: 10 + 17 * n]] for n, own in enumerate(_TOKENS)]


class RepliesBench(ModelBench):
    def __init__(self, model, tokens=1024, **limits):
        super().__init__(model, 8192, {FULL: tokens}, **limits)

    async def replies(self, prompts, reuse=EVERYTHING):
        jobs = [self.submit(prompt, REPLY_TOKENS, reuse) for prompt in prompts]
        await self.finish()
        return [job.reply for job in jobs]

    async def replies_alone(self, reuse=EVERYTHING):
        return [reply for prompt in PROMPTS for reply in await self.replies([prompt], reuse)]


@pytest.fixture(params=["llama", "gemma3", "granite", "qwen3_5_moe", "deepseek_v4"])
def model(request, tmp_path):
    folder = save_chat_model(tmp_path, request.param)
    return load_model(folder, dtype="float32", threads=1, device="cpu")


async def test_a_batch_split_prefill_preemption_and_drafts_change_no_token(model):
    alone = await RepliesBench(model).replies_alone(ReuseLimits())
    assert len({tuple(reply) for reply in alone}) == len(PROMPTS)

    assert await RepliesBench(model).replies(PROMPTS) == alone
    assert await RepliesBench(model, max_prefill_tokens=7).replies(PROMPTS) == alone

    for reuse in (EVERYTHING, ReuseLimits()):
        cramped = RepliesBench(model, tokens=208)
        assert await cramped.replies(PROMPTS, reuse) == alone
        assert cramped.scheduler.preemptions > 0

    drafting = RepliesBench(model, max_draft_tokens=7)
    assert await drafting.replies_alone() == alone
    assert await drafting.replies_alone() == alone  # now drafted from the tree
    assert (drafting.scheduler.accepted_tokens > 0) == drafting.cache.can_rewind
