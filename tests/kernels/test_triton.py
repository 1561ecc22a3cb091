"""The Triton kernels pass in the interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def test_operations_and_models_in_the_interpreter():
    tests = ["tests/kernels/test_operations.py", "tests/workers/engine/models/test_on_triton.py"]
    tests += ["tests/kernels/test_device_steps.py", "tests/kernels/test_tuned_kernels.py"]
    # The interpreter takes milliseconds a row, so it leaves out long cases that add little.
    in_float32_alone = "window or blocks or 80 or 256 or 576 or 31 or odd or repeated"
    too_slow = f"even_attention or 1050 or (float16 and ({in_float32_alone}))"
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-v", "-k", f"not ({too_slow})", *tests],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "test_attention_across_blocks[triton-float32-150] PASSED" in run.stdout
    assert "test_a_step_takes_its_tokens_from_the_step_before[graphs] PASSED" in run.stdout
    assert "test_a_model_runs_through_the_triton_kernels[granite] PASSED" in run.stdout
