"""Sampling draws from the distribution that transformers' filters define."""

from collections import Counter

import numpy as np
import pytest
import torch
from transformers import generation

from workers.engine.sampling import Sampler, Sampling

LOGITS = np.random.default_rng(0).normal(0, 2, 40).astype(np.float32)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_p": 0.8},
        {"top_p": 0.0},
        {"min_p": 0.2},
        {"temperature": 1.5, "top_k": 12, "top_p": 0.9, "min_p": 0.15},
    ],
)
def test_draws_follow_the_filtered_distribution(options):
    sampling = Sampling(**options, seed=1)
    scores = torch.from_numpy(LOGITS)[None] / sampling.temperature
    scores = generation.TopKLogitsWarper(sampling.top_k or len(LOGITS))(None, scores)
    scores = generation.TopPLogitsWarper(sampling.top_p)(None, scores)
    expected = generation.MinPLogitsWarper(sampling.min_p)(None, scores).softmax(-1)[0].numpy()

    sampler = Sampler(sampling)
    drawn = Counter(sampler.pick(LOGITS).token for _ in range(4000))
    assert all(expected[token] > 0 for token in drawn)
    assert [drawn[token] / 4000 for token in range(40)] == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_numbers_give_no_token(temperature):
    logits = np.array([0, np.nan, 1], np.float32)
    assert Sampler(Sampling(temperature=temperature)).pick(logits) is None
