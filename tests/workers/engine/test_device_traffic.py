"""What passes between the host and a GPU in a steady decode step.

The engine runs its real CUDA code on torch's meta device, whose tensors hold no values. Every torch
operation on every thread is watched, as is every call that could wait for a GPU.
"""

import contextlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

triton = pytest.importorskip("triton")

from ace_kernels.gpu import graphs  # noqa: E402
from ace_kernels.gpu.backend import TritonBackend  # noqa: E402
from ace_kernels.pools import synchronize  # noqa: E402
from tests.workers.engine.bench import words  # noqa: E402
from tests.workers.engine.model_bench import ModelBench  # noqa: E402
from tests.workers.engine.models.tiny import save_chat_model  # noqa: E402
from tests.workers.engine.test_overlap import NoRepeats  # noqa: E402
from workers.engine.models import Model, read_config  # noqa: E402
from workers.engine.models.random_tensors import RandomTensors  # noqa: E402

STEPS = 20  # Each stream gets a new page in that time.
SETTINGS = [
    {},
    {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "seed": 1},
    {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.1},
    {"logit_bias": {5: 1.0}, "min_tokens": 90, "ends": {0}, "top_logprobs": 20},
]


class Watch(TorchDispatchMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation is torch.ops.aten.copy_.default and arguments[0].device != arguments[1].device:
            return self.card.copy(*arguments, **options or {})
        result = operation(*arguments, **options or {})  # It raises if it needs a value.
        tensors = [each for each in tree_leaves([arguments, result]) if torch.is_tensor(each)]
        if any(each.is_meta for each in tensors) and not operation.is_view:
            self.card.counts[str(operation)] += 1
        return result


class FakeCard:
    def __init__(self, patch):
        self.counts, self.upload_sizes, self._pinned = Counter(), [], set()
        wait, empty = partial(self.count, "waits"), torch.empty
        stream = SimpleNamespace(synchronize=wait, wait_stream=lambda _: None)
        calls = {
            "synchronize": wait,
            "Event": SimpleNamespace(record=lambda _: None, synchronize=wait),
            "CUDAGraph": SimpleNamespace(replay=partial(self.count, "graphs")),
            **dict.fromkeys(("Stream", "current_stream", "graph_pool_handle"), stream),
            **dict.fromkeys(("device", "stream", "graph"), contextlib.nullcontext()),
        }
        for name, result in calls.items():
            patch.setattr(
                torch.cuda, name, wait if result is wait else lambda *_, r=result, **__: r
            )

        def allocate(*sizes, pin_memory=False, **options):
            tensor = empty(*sizes, **options)
            (self._pinned.add if pin_memory else self._pinned.discard)(id(tensor))
            return tensor

        patch.setattr(torch, "empty", allocate)
        patch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: tensor.is_meta))
        patch.setattr(triton.JITFunction, "run", partial(self.count, "kernels"))
        watched = partial(ThreadPoolExecutor, initializer=lambda: Watch(self).__enter__())
        patch.setattr("workers.engine.runner.ThreadPoolExecutor", watched)

    def count(self, what, *_, **__):
        self.counts[what] += 1

    def copy(self, target, source, non_blocking=False):
        host = source if target.is_meta else target
        if not non_blocking or id(host) not in self._pinned:
            self.count("waits")
        if target.is_meta:
            self.count("uploads")
            self.upload_sizes.append(source.nbytes)
            return target
        self.count("downloads")
        return target.random_(1, 200)


class CardBench(ModelBench):
    def steps_for(self, model, pools, queued):
        return model.steps(pools)

    async def counts(self, card):
        """Of STEPS steps, from one moment to another at which the next step is already queued."""
        totals = []
        with Watch(card):
            for _ in range(2):
                for _ in range(STEPS):
                    await self.engine.step()
                self.engine._next.output.result()
                totals.append(card.counts.copy())
        return {name: count / STEPS for name, count in (totals[1] - totals[0]).items()}


@pytest.fixture(scope="module")
def card():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ace_kernels.gpu.graphs.GRAPH_SIZES", graphs.GRAPH_SIZES[:4])
        yield FakeCard(patch)


@pytest.fixture(params=["llama", "gemma3", "granite"])
def bench(request, card, tmp_path):
    backend = TritonBackend(torch.bfloat16, "meta", graphs=True)
    backend.stream._is_cuda = True
    config = read_config(save_chat_model(tmp_path, request.param))
    model = Model(config, RandomTensors(), backend)
    return CardBench(model, 16384, {}, queued=True, max_prefill_tokens=4096)


async def test_a_step_is_one_upload_two_graphs_one_download_and_one_wait(bench, card):
    steady = {"uploads": 1, "graphs": 2, "downloads": 1, "waits": 1}
    for n, settings in enumerate(SETTINGS):
        bench.submit(words(n, 9), 400, **settings)
        assert await bench.counts(card) == steady
    bench.submit(words(9, 9), 400, grammar=NoRepeats(400))
    assert await bench.counts(card) == steady | {"uploads": 2}


@pytest.mark.parametrize("bench", ["llama"], indirect=True)
async def test_a_long_context_is_not_sent_again(bench, card):
    async def largest_upload(tokens):
        bench.submit(words(1, tokens), 400, repetition_penalty=1.1)
        await bench.counts(card)
        bench.engine.scheduler.end(*bench.engine.scheduler.running)
        return max(card.upload_sizes[-STEPS:])

    short = await largest_upload(9)
    assert await largest_upload(4000) < short + 100  # Its page table alone has 1,000 bytes.


@pytest.mark.parametrize("bench", ["llama"], indirect=True)
@pytest.mark.parametrize(
    ("slip", "noticed"),
    [
        (lambda tensor: synchronize(tensor), "waits"),
        (lambda tensor: torch.empty_like(tensor, device="cpu").copy_(tensor), "downloads"),
        (lambda tensor: torch.ones(1).to(tensor.device), "aten._to_copy.default"),
    ],
)
async def test_one_more_wait_or_copy_is_noticed(bench, card, slip, noticed):
    bench.submit(words(1, 9), 400)
    before, steps = await bench.counts(card), bench.engine.runner._steps
    steps.sample = lambda *both, sample=steps.sample: (slip(steps._masks), sample(*both))[1]
    assert (await bench.counts(card))[noticed] == before.get(noticed, 0) + 1
