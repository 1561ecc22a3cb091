"""What `auto` chooses for a model on some devices, and what it predicts."""

import pytest

from bus.catalog import EngineOptions
from bus.model_facts import ModelQuery, ModelReport
from bus.presence import Device, WorkerHeartbeat
from fleet.deployments.check import check
from fleet.models import Deployment
from tests.workers.engine.models.tiny import FAMILIES, SIZES
from tests.workers.models.folders import (
    ENCODER,
    LLAMA_8B,
    LLAMA_70B,
    THINKING,
    write_gguf,
    write_model,
)
from workers.engine.models import read_config
from workers.engine.startup.sizing import Footprint, pool_tokens
from workers.models.ace_support import EXPERIMENTAL
from workers.models.facts import read_facts

GIB = 1 << 30
EXPERTS = LLAMA_8B | {"architectures": ["OtherMoeForCausalLM"], "num_experts": 8}


def worker(gpus=0, gib=80, runtimes=("ace", "vllm"), name="w", **device):
    names = [f"cuda:{number}" for number in range(gpus)] or ["cpu"]
    devices = tuple(Device(name=each, total_bytes=gib * GIB, **device) for each in names)
    return WorkerHeartbeat(name=name, host="h", device_details=devices, runtimes=runtimes)


@pytest.fixture
def checked(tmp_path):
    def checked(config, *workers, runtime="auto", template=THINKING, replicas=1, **options):
        model = write_model(tmp_path, config, template)
        reports = {each.name: ModelReport(read_facts(ModelQuery(model=model))) for each in workers}
        deployment = Deployment(model=model, runtime=runtime, options=options, replicas=replicas)
        return check(deployment, workers, reports)

    return checked


def test_it_says_what_fits_and_how_many_conversations_stay_warm(checked):
    found = checked(LLAMA_8B, worker(gpus=8))
    parsers = {"tool_parser": "hermes", "reasoning_parser": "qwen3"}
    assert found.options == {"task": "generate", "gpus": 1, "memory_fraction": 0.92, **parsers}
    assert (found.fits, found.runtime, found.max_model_len) == (True, "vllm", 131072)
    assert found.weight_bytes == pytest.approx(16.06e9, rel=0.001)
    assert found.kv_tokens == pytest.approx((0.92 * 80 * GIB - 4 * GIB - 16.06e9) / 2**17, rel=0.01)
    assert found.warm_conversations == found.kv_tokens // 32_000 == 13
    assert "keeps 13 conversations of 32,000 tokens warm" in found.detail
    assert checked(LLAMA_8B, worker(gpus=8), kv_dtype="fp8").warm_conversations == 27


def test_it_takes_the_fewest_gpus_that_hold_a_conversation(checked):
    def spread(config, *workers, **options):
        found = checked(config, *workers, **options).options
        return [found.get(name) for name in ("gpus", "pipeline_parallel", "expert_parallel")]

    assert spread(LLAMA_70B, worker(gpus=8)) == [4, None, None]
    assert spread(LLAMA_70B, worker(gpus=8), quantization="fp8") == [2, None, None]
    assert spread(LLAMA_70B, worker(gpus=3)) == [3, 3, None]
    assert spread(EXPERTS, worker(gpus=8)) == [2, None, True]
    assert spread(EXPERTS, worker(gpus=8), gpus=8, expert_parallel=False) == [8, None, False]


def test_the_window_is_cut_to_what_the_cache_holds(checked):
    found = checked(LLAMA_8B, worker(gpus=1, gib=24))
    assert 32_000 < found.options["max_model_len"] < found.kv_tokens < 131072
    assert not checked(LLAMA_8B, worker(gpus=1, gib=24), max_model_len=100_000).fits


def test_what_does_not_fit_is_told_with_the_way_out(checked):
    slices = checked(LLAMA_70B, worker(gpus=7, gib=40, mig=True))
    assert (slices.fits, slices.kv_tokens, slices.options.get("gpus", 1)) == (False, 0, 1)
    named = checked(LLAMA_70B, worker(gpus=8), runtime="vllm")
    assert "It does not fit" in named.detail
    assert "more `gpus`" in named.detail
    assert not checked(LLAMA_8B, worker(gpus=1, other_bytes=70 * GIB)).fits
    assert not checked(LLAMA_8B, worker(gib=24), replicas=2).fits
    assert "room for only 2 of its 3" in checked(LLAMA_8B, worker(gpus=2), replicas=3).notes[-1]
    assert "only on a GPU" in checked(LLAMA_8B, worker(), runtime="vllm", host_kv_tokens=9).detail
    uneven = checked(LLAMA_8B, worker(gpus=8), runtime="vllm", gpus=3)
    assert "32 heads among 3 GPUs" in uneven.detail


def test_the_runtime_suits_the_model_the_devices_and_the_options(checked):
    cpu, awq = worker(name="cpu"), {"quantization_config": {"quant_method": "awq", "bits": 4}}
    fp8 = {"quantization_config": {"quant_method": "fp8"}}
    assert checked(LLAMA_8B, cpu).runtime == checked(LLAMA_8B | fp8, cpu).runtime == "ace"
    assert checked(LLAMA_8B, cpu, worker(gpus=1, runtimes=["sglang"])).runtime == "sglang"
    assert checked(LLAMA_8B, worker(gpus=1), disk_kv_tokens=10**6).runtime == "ace"
    assert checked(LLAMA_8B | awq, cpu).runtime == "vllm"
    assert checked(LLAMA_8B | awq, cpu).weight_bytes == pytest.approx(5.7e9, rel=0.03)
    refused = checked(EXPERTS, worker(runtimes=["ace"]))
    assert (refused.fits, refused.runtime) == (False, None)
    assert "ACE does not serve the architecture OtherMoeForCausalLM" in refused.detail
    assert "vLLM needs a worker that was started with --runtime vllm" in refused.detail


def test_an_fp8_cache_on_a_cpu_counts_the_ace_engines_wider_weights(checked):
    found = checked(LLAMA_8B, worker(), kv_dtype="fp8")
    assert (found.runtime, found.weight_bytes) == ("ace", pytest.approx(32.12e9, rel=0.001))


def test_a_gguf_goes_to_llama_cpp_with_a_window_for_each_slot(tmp_path):
    model = str(write_gguf(tmp_path / "m.gguf"))
    reports = {"w": ModelReport(read_facts(ModelQuery(model=model)))}
    live = [worker(runtimes=["ace", "vllm", "llamacpp"])]
    found = check(Deployment(model=model, runtime="auto"), live, reports)
    assert (found.runtime, found.max_model_len) == ("llamacpp", 8192)
    assert found.options == {"task": "generate", "kv_tokens": 4 * 8192}


def test_an_encoder_leaves_most_of_its_gpu_to_others(checked):
    found = checked(ENCODER, worker(gpus=1), template=None)
    assert (found.fits, found.options["task"], found.kv_tokens) == (True, "embed", 0)
    assert found.options["memory_fraction"] < 0.1
    assert found.needed_bytes < 8 * GIB


@pytest.mark.parametrize("family", FAMILIES)
def test_the_prediction_follows_the_ace_engines_own_sizing(checked, tmp_path, family):
    config = SIZES | FAMILIES[family] | {"vocab_size": 300, "hidden_size": 1536}
    config |= {"head_dim": 64} if "head_dim" in config else {}
    write_model(tmp_path, config)
    model = read_config(tmp_path)
    if model.architecture in EXPERIMENTAL:
        assert not checked(
            config | {"architectures": [model.architecture]}, worker(runtimes=["ace"])
        ).fits
        return
    footprint = Footprint(model.weight_bytes("auto"), model.slot_bytes("auto", "cpu"), model.window)
    expected = pool_tokens(footprint, EngineOptions(kv_fraction=0.5), 8 * GIB, 1, on_cpu=True)
    found = checked(
        config | {"architectures": [model.architecture]}, worker(gib=8), kv_fraction=0.5
    )
    assert (found.runtime, found.kv_tokens) == ("ace", pytest.approx(expected, rel=0.1))
