"""The GPU check serves, reports what fails, and runs through in Triton's interpreter."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from ace_kernels.gpu.tuning import Tuning
from ace_kernels.reference import ReferenceBackend
from tests.ace_fleet.command import ace_fleet
from workers.engine.gpu_check import aims, limits, report, serving, shapes
from workers.engine.gpu_check.limits import Work, least_seconds
from workers.engine.gpu_check.rig import FP8, PLAIN, Rig, Sizes, require_agreement

H100 = {limits.BYTES_A_SECOND: 3e12, limits.FLOPS_A_SECOND: 8e14}
ABSENT = "django redis platformdirs psutil huggingface_hub transformers tokenizers llguidance click"


def small_rig():
    sizes = Sizes(80, 200, 64, 5, (1, 4), 6, 8, 8192, 2, 64)
    return Rig("cpu", torch.float32, shapes.SMALL, sizes, dict(H100))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_table_is_filled_where_little_but_torch_is_installed(tmp_path):
    for name in ABSENT.split():
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    path = tmp_path / "report.md"
    search = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    run = subprocess.run(
        [sys.executable, "-m", "workers.engine.gpu_check", f"--report={path}"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": search},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    text = path.read_text()
    assert run.stdout.startswith(text)
    assert len(re.findall(r"--- \|\n\| ", text)) == 8
    assert text.count("the same bits") == 4
    assert "not measured" not in text


def test_the_engine_serves_each_case(monkeypatch):
    """Plain torch stands in for the kernels."""
    rig, backend = small_rig(), ReferenceBackend()
    backend.tuning = Tuning()
    monkeypatch.setattr(Rig, "backend", lambda *_: (backend, []))
    cases = [case for _, case, _, _ in serving.rows(rig, PLAIN)]
    assert cases == [
        "1 stream, greedy",
        "1 stream, sampled",
        "4 streams, greedy",
        "4 streams, sampled",
        "6 streams on a shared prefix of 80",
        "First token, 5 new after 80 cached",
        "First token, 200 cold, beside a stream",
    ]
    assert backend.tuning.shared_prefixes
    assert len(list(serving.rows(rig, PLAIN, read_once=False))) == 1
    assert not backend.tuning.shared_prefixes
    assert [row[1] == "not measured" for row in aims.rows(rig)] == [False, False, False, True]


def test_limits_and_aims_for_llama_8b():
    figures = H100 | {"1 streams, greedy": 160, aims.SHARED: 9000, aims.UNSHARED: 3100}
    figures |= {"256 streams, greedy": 100, "256 streams, sampled": 96, "torch's cudnn": 499}
    rig = Rig("cpu", torch.bfloat16, shapes.REAL, Sizes(), figures)
    assert [row[-1] for row in aims.rows(rig)] == ["yes", "yes", "no", "no"]
    # A decode reads 7.5 billion weights. A prefill does two operations with each, for each token.
    assert least_seconds(rig, PLAIN, Work(1, 1, 0, 0)) == pytest.approx(15e9 / 3e12, rel=0.01)
    assert least_seconds(rig, FP8, Work(1, 1, 1e5, 0)) == pytest.approx(14.6e9 / 3e12, rel=0.01)
    assert least_seconds(rig, PLAIN, Work(4096, 0, 0, 0)) == pytest.approx(0.0715, rel=0.01)


def wrong(rig):
    yield ("before",)
    require_agreement(float("nan"), 0.1)


def crashes(rig):
    os._exit(3)


def right(rig):
    rig.figures[aims.decode_rate(1, "greedy")] = 156
    yield ("after",)


@pytest.mark.slow
def test_a_part_that_is_wrong_or_crashes_fails_the_check_and_spares_the_rest(monkeypatch, tmp_path):
    parts = {part.__name__: part for part in (wrong, crashes, right)}
    monkeypatch.setattr(report, "tables", lambda _: [report.Table("Title", ("Column",), parts)])
    assert not report.run_check(small_rig(), tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text()
    assert re.search(r"before .*\n.*wrong .*nan is above.*\n.*crashes .*status 3.*\n. after", text)
    assert "| 156 | 155 | yes |" in text
    assert "Parts that failed: 2." in text


def test_no_part_starts_when_time_has_run_out(monkeypatch, tmp_path):
    monkeypatch.setattr(report, "TOTAL_SECONDS", 0)
    assert not report.run_check(replace(small_rig(), figures={}), tmp_path / "report.md")
    assert "NOT RUN: out of time" in (tmp_path / "report.md").read_text()


@pytest.mark.skipif(torch.cuda.is_available(), reason="This machine has a GPU.")
def test_doctor_says_why_it_cannot_check(tmp_path):
    path = tmp_path / "report.md"
    assert "sees no GPU" in ace_fleet("doctor", "--gpu", f"--report={path}", status=1)
    assert not path.exists()
    assert "goes with --gpu" in ace_fleet("doctor", f"--report={path}", status=2)
