"""`sample` on the device gives the host's tokens. test_triton.py runs this in the interpreter."""

import numpy as np
import pytest
import torch

from ace_kernels import AttentionShape, Batch, Chunk
from ace_kernels.sampling import DISCARDED, NO_TOKEN, Draw, Rules, SamplingParams, sample
from ace_kernels.steps import sampled_in
from tests.kernels.conftest import INTERPRETED

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")

VOCABULARY = 203  # Several blocks, and a part of a block and of a mask's word.
PAGES = np.arange(32, dtype=np.int32)
PENALTIES = {"presence_penalty": 0.7, "frequency_penalty": 0.4}
SETTINGS = [
    {"temperature": 0},
    {},
    {"temperature": 0.3, "top_logprobs": 0},
    {"top_k": 5, "top_logprobs": 20},
    {"top_k": 2**40},
    {"top_p": 0.8},
    {"top_p": 0.0},
    {"min_p": 0.2},
    {"min_p": 1.0},
    {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.05},
    {"logit_bias": {3: 4.0, 7: -np.inf, 202: 3.0}, "top_logprobs": 2},
    {"min_tokens": 31},
    PENALTIES,
    {"repetition_penalty": 1.8},
    {"repetition_penalty": 0.5, "logit_bias": dict.fromkeys(range(0, 200, 3), -2.0), **PENALTIES},
]


class Lookup:
    """A model whose logits are a table's row for the input token."""

    def __init__(self, dtype=torch.float32, *, graphs=False):
        from ace_kernels.gpu.backend import TritonBackend

        table = torch.randn(VOCABULARY, VOCABULARY, generator=torch.Generator().manual_seed(0))
        table[0, 150], table[1, 20], table[2, ::2] = torch.nan, torch.inf, -torch.inf
        self.table = (2 * table).to(dtype).float().numpy()
        backend = TritonBackend(dtype, "cpu", graphs=graphs)
        packed = backend.pack(torch.from_numpy(self.table))
        model = backend.compile(lambda ops: ops.keep_sampled(ops.embed(packed))[0])
        pools = {"full": backend.new_pool(AttentionShape(1, 1, 1, 16), len(PAGES))}
        self.steps = model.steps(pools, VOCABULARY, Batch.of)

    def on_device(self, draws, masks=None, keep=()):
        chunks = [Chunk(d.latest, len(d.earlier), PAGES, len(d.latest)) for d in draws]
        self.steps.forward(chunks, draws)
        return self.steps.sample(masks, keep)()

    def on_host(self, draws, masks=None):
        return sample(self.table[np.concatenate([d.latest for d in draws])], draws, masks)

    def agree(self, draws, masks=None):
        actual, expected = self.on_device(draws, masks), self.on_host(draws, masks)
        assert actual.tokens == expected.tokens
        assert actual.logprobs.keys() == expected.logprobs.keys()
        for row, (sampled, top) in expected.logprobs.items():
            assert actual.logprobs[row].sampled == pytest.approx(sampled, abs=1e-5)
            np.testing.assert_allclose(actual.logprobs[row].top, top, atol=1e-5)
        return actual.tokens


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("ace_kernels.gpu.draws._BLOCK", 64)


def draw_of(rules, tokens, random, rows=1, outputs=30):
    tokens = np.array(tokens, np.int32)
    return Draw(rules, tokens[:-rows], tokens[-rows:], outputs, random.random(rows).tolist())


def masks_for(draws, random):
    rows = sum(len(draw.latest) for draw in draws if draw.rules.masked)
    return random.integers(-(2**31), 2**31, (rows, 7), dtype=np.int32)


def test_every_setting_gives_the_hosts_token_as_replies_grow():
    model, random = Lookup(torch.float16), np.random.default_rng(0)  # 16 bits have ties.
    replies = {
        Rules(SamplingParams(**each), range(0, 200, 2), masked=n % 4 == 2): [
            *random.integers(3, VOCABULARY, 100)
        ]
        for n, each in enumerate(SETTINGS)
    }
    for outputs in (29, 30, 31):
        draws = [draw_of(*each, random, outputs=outputs) for each in replies.items()]
        tokens = model.agree(draws, masks_for(draws, random))
        for reply, token in zip(replies.values(), tokens, strict=True):
            reply.append(max(token, 3))


def test_a_draft_stands_up_to_its_first_wrong_token_and_counts_for_penalties():
    model, random = Lookup(), np.random.default_rng(1)
    bias = dict.fromkeys((10, 11, 12), 20.0)
    params = SamplingParams(frequency_penalty=2, logit_bias=bias, min_tokens=2, top_logprobs=1)
    draw = draw_of(Rules(params, [10], masked=True), [5, 6, 7, 0, 0, 0, 0], random, 5, outputs=0)
    masks = np.full((10, 7), -1, np.int32)
    masks[[3, 8], 0] = ~(1 << 10)
    for row in range(4):
        draw.latest[row + 1] = model.on_host([draw], masks).tokens[row]
    wrong = Draw(draw.rules, draw.earlier, draw.latest.copy(), 0, draw.uniforms)
    wrong.latest[2] = 99
    tokens = model.agree([draw, wrong], masks)
    assert tokens[:4] == draw.latest[1:].tolist()
    assert tokens[5:] == [*tokens[:2], *[DISCARDED] * 3]


def test_rows_that_are_not_numbers_or_allow_nothing_give_no_token():
    model, random = Lookup(), np.random.default_rng(2)
    plain = Rules(SamplingParams(top_p=0.9, top_logprobs=1))
    draws = [draw_of(plain, [token], random, outputs=0) for token in (0, 1, 2)]
    draws += [draw_of(Rules(SamplingParams(), masked=True), [5], random, outputs=0)]
    tokens = model.agree(draws, np.zeros((1, 7), np.int32))
    assert [token == NO_TOKEN for token in tokens] == [True, True, False, True]


def test_the_ends_of_the_random_range_give_tokens_that_can_occur():
    model, rules = Lookup(), Rules(SamplingParams(top_k=3))
    latest = np.array([2], np.int32)
    draws = [Draw(rules, latest[:0], latest, 0, [each]) for each in (0.0, 1 - 2**-53)]
    assert set(model.on_device(draws).tokens) <= set(np.argsort(model.table[2])[-3:])


@pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "launches"])
def test_a_step_takes_its_tokens_from_the_step_before(graphs):
    model, random = Lookup(graphs=graphs), np.random.default_rng(3)
    rules = Rules(SamplingParams(**PENALTIES))
    first = model.agree([draw_of(rules, [9, token], random, outputs=1) for token in (0, 8, 7)])
    draws = [draw_of(rules, [9, 8, sampled_in(row)], random, outputs=2) for row in (2, 0, 1)]
    second = model.on_device(draws, keep=[2])
    for draw, token in zip(draws, (first[2], 0, first[1]), strict=True):
        draw.latest[0] = token
    assert second.tokens == model.on_host(draws).tokens
    np.testing.assert_array_equal(second.logits[2], model.table[first[1]])
    with pytest.raises(ValueError, match="Token ids"):
        model.on_device([draw_of(rules, [sampled_in(3)], random, outputs=0)])


@pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "launches"])
def test_resident_memory_is_reused_when_full_and_grows_for_a_step_that_needs_more(
    graphs, monkeypatch
):
    monkeypatch.setattr("ace_kernels.gpu.resident.ResidentArrays.__init__.__defaults__", (1024,))
    model, random = Lookup(graphs=graphs), np.random.default_rng(4)
    for sequences in (1, 1, 1, 4, 1):
        rules = [Rules(SamplingParams(repetition_penalty=3)) for _ in range(sequences)]
        model.agree([draw_of(each, random.integers(3, 200, 150), random) for each in rules])
    assert len(model.steps._passes.resident.memory) > 1024
