"""A failed engine's status quotes the cause, and not whatever it printed last."""

import pytest

from workers.process.exit_cause import exit_cause

PYTHON = """\
WARNING 01-01 [importing.py:1] Cannot load a plugin: ImportError: no triton
(EngineCore pid=2) ERROR 01-01 [core.py:1] Traceback (most recent call last):
(EngineCore pid=2) ERROR 01-01 [core.py:1] torch.OutOfMemoryError: out of memory
(APIServer pid=1)     raise RuntimeError(
(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.
resource_tracker.py:2: UserWarning: resource_tracker: 1 leaked semaphore
  warnings.warn('resource_tracker: There appear to be %d '"""
NATIVE = """\
0.00.008.041 W srv    load_model: an error may follow
0.00.008.129 E gguf_init: invalid magic characters
0.00.008.998 E srv    main: exiting due to model loading error"""


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (PYTHON, "torch.OutOfMemoryError: out of memory"),
        (NATIVE, "0.00.008.129 E gguf_init: invalid magic characters"),
        ("error: invalid argument: --nope\nusage: server", "error: invalid argument: --nope"),
        ("Loading weights\nFutureWarning: this will be an error", ""),
    ],
    ids=["python", "native", "usage", "killed"],
)
def test_the_cause_is_found(output, cause):
    assert exit_cause(output.splitlines()) == cause
