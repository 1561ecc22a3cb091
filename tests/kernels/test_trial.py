"""The start-up trial keeps the fastest prefill that is right, and a failure costs only itself."""

import json
import os
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from ace_kernels import AttentionShape
from ace_kernels.gpu import trial
from ace_kernels.gpu.attention_case import AttentionCase, Setting
from ace_kernels.gpu.isolation import CallError, Isolated
from ace_kernels.gpu.layer_attention import torch_attention
from ace_kernels.gpu.trial import Outcome, Workload
from ace_kernels.gpu.tuning import Prefill

SETTING = Setting("cpu", torch.bfloat16, "auto", AttentionShape(32, 32, 8, 128))


def test_a_call_that_raises_dies_or_hangs_costs_only_itself():
    with Isolated() as child:
        first = child.call(os.getpid, 60)
        assert child.call(os.getpid, 60) == first != os.getpid()
        for call, seconds, cause in (
            (partial(int, "x"), 60, "raised ValueError"),
            (partial(os._exit, 7), 60, "ended its process, with status 7"),
            (partial(time.sleep, 600), 1, "took over 1 s"),
        ):
            with pytest.raises(CallError, match=cause):
                child.call(call, seconds)
        last = child.call(os.getpid, 60)
    with pytest.raises(ProcessLookupError):
        os.kill(last, 0)


@pytest.mark.slow
def test_real_candidates_are_measured_after_one_that_cannot_run(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    setting = Setting("cpu", torch.float16, "auto", AttentionShape(1, 1, 1, 16))
    tried = [Prefill("cudnn"), Prefill("gathered", 64), Prefill("flash")]
    failed, *passed = trial.run_trial(setting, tried, Workload((), ((0, 256), (3, 260))))
    assert "cudnn" in failed.problem
    assert [(each.problem, each.teraflops > 0) for each in passed] == [("", True)] * 2


@pytest.mark.parametrize("error", [0.03, float("nan")])
def test_a_wrong_candidate_is_not_timed(monkeypatch, error):
    monkeypatch.setattr(AttentionCase, "error", lambda _: error)
    setting = replace(SETTING, shape=AttentionShape(1, 1, 1, 16))
    outcome = trial.measure(setting, Prefill(), Workload())
    assert (outcome.teraflops, outcome.problem[:26]) == (0, "differs from the reference")


@pytest.fixture
def trials(monkeypatch):
    """Stands in for a card, on which cuDNN fails and each other candidate beats the one before."""
    settings = []

    def run_trial(setting, tried, workload):
        settings.append(setting)
        timed = [Outcome(each, 100.0 + index) for index, each in enumerate(tried[:-1])]
        return [*timed, Outcome(tried[-1], problem="raised RuntimeError()")]

    monkeypatch.setattr(trial, "run_trial", run_trial)
    return settings


def test_the_winner_is_recorded_for_each_setting(tmp_path, trials):
    winner = trial.fastest_prefill(SETTING, tmp_path)
    assert winner.prefill == Prefill("flash")
    assert trial.fastest_prefill(SETTING, tmp_path) == winner
    [record] = tmp_path.iterdir()
    assert json.loads(record.read_text())["problems"] == {"torch's cudnn": "raised RuntimeError()"}
    other = replace(SETTING, kv_dtype="fp8")
    trial.fastest_prefill(other, tmp_path)
    assert trials == [SETTING, other]


@pytest.mark.parametrize(
    "content", [b"", b"\xff", b"[]", b'{"fastest": "gone"}', b'{"fastest": []}']
)
def test_a_damaged_record_means_a_new_trial(tmp_path, trials, content):
    winner = trial.fastest_prefill(SETTING, tmp_path)
    next(tmp_path.iterdir()).write_bytes(content)
    assert trial.fastest_prefill(SETTING, tmp_path) == winner
    assert trial.fastest_prefill(SETTING, tmp_path) == winner
    assert len(trials) == 2


def test_a_trial_that_nothing_passed_is_not_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "run_trial", lambda *_: [Outcome(Prefill(), problem="raised")])
    assert trial.fastest_prefill(SETTING, tmp_path) is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kernel", ["flash", "cudnn"])
def test_torchs_gpu_kernels_take_our_arguments(kernel):
    """On the meta device, torch checks a call against the operator and gives its shapes."""
    q, kv = (torch.empty(1, heads, rows, 64, device="meta") for heads, rows in ((4, 5), (2, 9)))
    attended, lse = torch_attention(kernel, q, kv, kv, 0.1, causal=False)
    assert (attended.shape, lse.shape) == (q.shape, (1, 4, 5, 1))
