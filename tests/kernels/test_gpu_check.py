"""The GPU check runs through, in Triton's interpreter, where little but torch is installed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from workers.engine.gpu_check import __main__ as check
from workers.engine.gpu_check import shapes
from workers.engine.gpu_check.rig import Rig

WITHOUT_THE_REST = """
import runpy, sys
absent = "django msgspec redis platformdirs psutil huggingface_hub transformers tokenizers bus"
sys.modules.update(dict.fromkeys(absent.split()))
runpy.run_module("workers.engine.gpu_check", run_name="__main__")
"""


def test_every_table_is_filled():
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_REST],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert len(re.findall(r"--- \|\n\| Llama tiny \|", run.stdout)) == 6
    assert run.stdout.count("the same bits") == 3


def test_a_wrong_result_fails_the_check_and_the_rest_still_runs(monkeypatch, capsys):
    rig = Rig("cpu", "float32", shapes.SMALL, (10,), 9, new_tokens=1, streams=1, rounds=1)

    def part(error):
        yield (f"error {error}",)
        rig.require_agreement(error)

    parts = [lambda: part(0.5), lambda: part(float("nan")), lambda: part(1e-6)]
    monkeypatch.setattr(check, "choose_rig", lambda: rig)
    monkeypatch.setattr(check, "tables", lambda _: [("Title", ("Column",), parts)])
    assert check.main() == 1
    assert re.search(r"error 1e-06 \|\n\n2 parts failed", capsys.readouterr().out)
