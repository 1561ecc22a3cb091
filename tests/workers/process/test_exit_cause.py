"""A failed engine's status quotes the cause, and not whatever it printed last."""

import pytest

from workers.process.exit_cause import exit_cause
from workers.process.log_tail import MAX_LINES, LogTail

PYTHON = """\
WARNING 01-01 10:00:00 [importing.py:1] Cannot load a plugin: ImportError: no triton
(EngineCore pid=2) ERROR 01-01 10:00:00 [core.py:1] Traceback (most recent call last):
(EngineCore pid=2) ERROR 01-01 10:00:00 [core.py:1] torch.OutOfMemoryError: out of memory
(APIServer pid=1)     raise RuntimeError(
(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.
resource_tracker.py:2: UserWarning: resource_tracker: 1 leaked semaphore
  warnings.warn('resource_tracker: There appear to be %d '"""
NATIVE = """\
0.00.008.041 W srv    load_model: an error may follow
0.00.008.129 E gguf_init: invalid magic characters
0.00.008.998 E srv    main: exiting due to model loading error"""
SETTINGS = """\
(APIServer pid=1) ValidationError: 1 validation error for ModelConfig
(APIServer pid=1)   Value error, too long. [type=value_error, input_value=ArgsKwargs((), {})]
(APIServer pid=1)     For further information visit https://errors.pydantic.dev/v/value_error"""
SGLANG_KILLED = """\
Traceback (most recent call last):
EOFError
RuntimeError: Rank 0 scheduler died during initialization (exit code: -9)"""
SGLANG = f"""\
[2026-01-01 10:00:00 TP0] Scheduler hit an exception: Traceback (most recent call last):
    except ValueError: pass
RuntimeError: Not enough memory.
[2026-01-01 10:00:01] Received sigquit from a child process. It usually means the child failed.
{SGLANG_KILLED}"""
ASSERTION = """\
(Worker_TP0 pid=3) ERROR 01-01 10:00:00 [executor.py:1]     assert heads % ranks == 0
(Worker_TP0 pid=3) ERROR 01-01 10:00:00 [executor.py:1]            ^^^^^^^^^^^^^^^^^^
(Worker_TP0 pid=3) ERROR 01-01 10:00:00 [executor.py:1] AssertionError
Exception ignored in: <function Executor.__del__>
AttributeError: 'Executor' object has no attribute 'workers'"""


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (PYTHON, "torch.OutOfMemoryError: out of memory"),
        (NATIVE, "gguf_init: invalid magic characters"),
        (SETTINGS, "ValidationError: 1 validation error for ModelConfig: Value error, too long."),
        (SGLANG, "RuntimeError: Not enough memory."),
        (
            SGLANG_KILLED,
            "RuntimeError: Rank 0 scheduler died during initialization (exit code: -9)",
        ),
        (ASSERTION, "AssertionError, at `assert heads % ranks == 0`"),
        ("error: invalid argument: --nope\nusage: server", "error: invalid argument: --nope"),
        ("Loading weights\nFutureWarning: this will be an error", ""),
    ],
    ids=["python", "native", "settings", "sglang", "sglang killed", "assertion", "usage", "killed"],
)
def test_the_cause_is_found(output, cause):
    assert exit_cause(output.splitlines()) == cause


def test_an_old_driver_is_named_though_torch_only_warns_of_it():
    lines = [
        "UserWarning: CUDA initialization: The NVIDIA driver on your system is too old",
        "RuntimeError: Failed to infer device type",
    ]
    assert "580 or later" in exit_cause(lines)


def test_a_cause_outlasts_the_lines_that_the_log_keeps():
    tail = LogTail(hidden="key", echo=False)
    tail.feed(b"ValueError: the cause\n" + b"  a frame\n" * 2 * MAX_LINES)
    assert tail.explain_exit().endswith("ValueError: the cause")
