"""Drafts save steps where a reply copies, cost nothing where it does not, and change no token."""

import random

import numpy as np
import pytest

from radix_cache import Prefix
from tests.workers.engine.bench import COUNTING, EVERYTHING, KINDS, Bench, words
from workers.engine.cache.reuse_limits import ReuseLimits
from workers.engine.scheduling.proposer import DraftProposer

QUOTED = [*COUNTING[:100], 7, COUNTING[0]]  # the reply goes on to copy the first hundred


@pytest.mark.parametrize("kind", ["full", "window"])
async def test_a_reply_that_copies_its_prompt_takes_few_steps(kind):
    bench = Bench(pages=32, max_draft_tokens=7, **KINDS[kind])
    await bench.run(QUOTED, 90)
    assert bench.model.steps < 25
    assert bench.scheduler.accepted_tokens == bench.scheduler.drafted_tokens > 65


async def test_a_recurrent_model_gets_no_drafts():
    bench = Bench(pages=32, max_draft_tokens=7, **KINDS["state"])
    await bench.run(QUOTED, 30)
    assert bench.scheduler.drafted_tokens == 0


async def test_an_earlier_reply_is_a_draft_for_its_tenant_alone():
    bench = Bench(pages=64, max_draft_tokens=7)

    async def steps(reuse):
        before = bench.model.steps
        await bench.run([COUNTING[0]] * 2, 100, reuse)
        return bench.model.steps - before

    assert await steps(EVERYTHING) == 100
    assert await steps(EVERYTHING) < 30
    assert await steps(ReuseLimits("b:b", EVERYTHING.limit)) == 100
    assert await steps(ReuseLimits(EVERYTHING.namespace, limit=1)) == 100


async def test_rejected_tokens_never_reach_the_tree():
    bench = Bench(pages=32, max_draft_tokens=7)
    prompt = [*COUNTING[:30], *words(9, 20), COUNTING[0]]
    job = await bench.run(prompt, 32)
    assert bench.scheduler.drafted_tokens > bench.scheduler.accepted_tokens
    kept = job.sequence.tokens[:-1]
    assert bench.cache.tree.match(Prefix(kept, EVERYTHING.namespace)).length == len(kept)
    assert bench.cache.tree.used == len(kept)
    await bench.run([*kept, 3], 3)  # and the model finds the right KV under them


async def test_a_draft_stops_at_an_end_token_and_at_the_limit():
    bench = Bench(pages=32, max_draft_tokens=7)
    for length in range(20, 29):
        stops = bench.submit(QUOTED, 90, ReuseLimits(), ends={COUNTING[length]})
        await bench.run(QUOTED, length, ReuseLimits())
        assert stops.reply == list(COUNTING[1 : length + 1])


async def test_seeded_samples_are_the_same_with_and_without_drafts():
    """Token for token, and so in distribution too."""
    replies = []
    for draft_tokens in (0, 7):
        bench = Bench(pages=64, max_draft_tokens=draft_tokens)
        for seed in range(10):
            job = bench.submit(QUOTED, 60, temperature=0.5, seed=seed)
            await bench.finish()
            replies.append(job.reply)
    assert replies[:10] == replies[10:]
    assert len(set(map(tuple, replies))) > 5
    assert bench.scheduler.drafted_tokens > bench.scheduler.accepted_tokens > 50


def test_drafting_turns_itself_down_when_drafts_fail():
    """A common phrase, each time followed by something new."""
    rng = random.Random(0)
    phrases = ([1, 2, 3, rng.randrange(100, 10**6)] for _ in range(100))
    tokens = np.array([token for phrase in phrases for token in phrase], np.int32)
    proposer, wasted = DraftProposer(), []
    for length in range(1, len(tokens) - 8):
        proposer.observe(tokens[:length])
        draft = proposer.draft(7, break_even=0.25)
        wasted.append(int((draft != tokens[length : length + len(draft)]).sum()))
    assert sum(wasted[:40]) > 0
    assert sum(wasted[40:]) == 0
