"""Sampling draws from the distribution that transformers' filters define."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import generation

from ace_kernels.sampling.top_k_top_p import sample_token
from bus.cache import Flow
from workers.engine.cache.reuse_limits import ReuseLimits
from workers.engine.sampling.sampler import Sampler, SamplingParams
from workers.engine.scheduling.sequence import Sequence

LOGITS = np.random.default_rng(0).normal(0, 2, 40).astype(np.float32)


def sampler_of(params, prompt=(0,)):
    """A function from logits to the next token of one reply."""
    options = {"end_tokens": frozenset(), "reuse": ReuseLimits(), "flow": Flow()}
    sequence = Sequence(np.array(prompt), max_tokens=9999, sampler=Sampler(params), **options)

    def next_token(logits):
        if sampled := sequence.sample_from(logits):
            sequence.append(sampled)
        return sampled

    return next_token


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
def test_samples_follow_the_filtered_distribution(options):
    sampling = SamplingParams(**options, seed=1)
    scores = torch.from_numpy(LOGITS)[None] / sampling.temperature
    scores = generation.TopKLogitsWarper(sampling.top_k or len(LOGITS))(None, scores)
    scores = generation.TopPLogitsWarper(sampling.top_p)(None, scores)
    expected = generation.MinPLogitsWarper(sampling.min_p)(None, scores).softmax(-1)[0].numpy()

    sampler = sampler_of(sampling)
    drawn = Counter(sampler(LOGITS).token for _ in range(4000))
    assert all(expected[token] > 0 for token in drawn)
    assert [drawn[token] / 4000 for token in range(40)] == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_numbers_give_no_token(temperature):
    logits = np.array([0, np.nan, 1], np.float32)
    assert sampler_of(SamplingParams(temperature=temperature))(logits) is None


def test_a_seed_gives_each_token_the_next_number_of_pythons_generator():
    sampler, uniform = sampler_of(SamplingParams(seed=7)), random.Random(7).random
    totals = torch.from_numpy(LOGITS).double().softmax(-1).cumsum(-1).numpy()
    for _ in range(50):
        assert sampler(LOGITS).token == totals.searchsorted(uniform())


@pytest.mark.parametrize("spread", [0.5, 4])
@pytest.mark.parametrize(
    "options", [{}, {"top_k": 5}, {"top_k": 900}, {"top_p": 0.7}, {"min_p": 0.3}, {"top_p": 0.999}]
)
def test_a_large_vocabulary_is_sampled_as_a_full_sort_would(spread, options):
    logits = np.random.default_rng(1).normal(0, spread, 20_011).astype(np.float32)
    logits[::7] = -np.inf
    settings = {"top_k": 0, "top_p": 1, "min_p": 0} | options
    scores = torch.from_numpy(logits)[None].double() / 0.8
    scores = generation.TopKLogitsWarper(settings["top_k"] or len(logits))(None, scores)
    scores = generation.TopPLogitsWarper(settings["top_p"])(None, scores)
    shares = generation.MinPLogitsWarper(settings["min_p"])(None, scores).softmax(-1)[0].numpy()
    for uniform in (0, *np.linspace(0.01, 0.99, 20), 1 - 2**-53):
        token = sample_token(logits, float(logits.max()), uniform, temperature=0.8, **settings)
        assert shares[token] > 0
        assert shares[:token].sum() - 1e-3 <= uniform <= shares[: token + 1].sum() + 1e-3


def test_biases_and_penalties_follow_their_definitions():
    prompt, bias, reply = np.array([3, 3, 9, 20], np.int32), {5: 1.5, 6: -100.0}, []
    penalties = {"presence_penalty": 0.4, "frequency_penalty": 0.1, "repetition_penalty": 1.3}
    sampler = sampler_of(SamplingParams(temperature=0, logit_bias=bias, **penalties), prompt)
    for logits in np.random.default_rng(2).normal(-1, 1, (120, 40)).astype(np.float32):
        logits.flags.writeable = False
        scores = torch.tensor([[each + bias.get(n, 0) for n, each in enumerate(logits)]])
        seen = torch.tensor([[*prompt.tolist(), *reply]])
        scores = generation.RepetitionPenaltyLogitsProcessor(1.3)(seen, scores)[0].numpy()
        counts = np.bincount(np.array(reply, int), minlength=40)
        reply.append(int((scores - 0.4 * (counts > 0) - 0.1 * counts).argmax()))
        assert sampler(logits).token == reply[-1]


def test_log_probabilities_are_the_models_own():
    sampled = sampler_of(SamplingParams(temperature=0.3, logit_bias={7: 100}, top_logprobs=3))(
        LOGITS
    )
    expected = torch.from_numpy(LOGITS).log_softmax(-1)
    best = expected.topk(3)
    assert (sampled.token, sampled.logprob) == (7, pytest.approx(expected[7].item()))
    assert [token for token, _ in sampled.top] == best.indices.tolist()
    assert [logprob for _, logprob in sampled.top] == pytest.approx(best.values.tolist(), abs=1e-5)
