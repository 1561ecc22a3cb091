"""The back ends under test: each native ISA that this CPU runs, or else Triton's interpreter.

Triton reads TRITON_INTERPRET as it is imported, so test_triton.py starts a second pytest with it.
"""

import os

import pytest
import torch

from ace_kernels.cpu.backend import NativeBackend
from ace_kernels.cpu.compiler import find_compiler

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

NATIVE = {
    f"{isa.name}-{'fixed' if fixed_point else 'float32'}": (isa, fixed_point)
    for isa in find_compiler().isas()
    for fixed_point in (True, False)
}
TRITON = {"triton-float32": torch.float32, "triton-float16": torch.float16}


@pytest.fixture(scope="session", params=NATIVE)
def native(request):
    """Makes the back end, given a number of threads."""
    isa, fixed_point = NATIVE[request.param]
    compiler = find_compiler()
    return lambda threads: NativeBackend(compiler, isa, fixed_point=fixed_point, threads=threads)


@pytest.fixture(scope="session", params=TRITON if INTERPRETED else NATIVE)
def backend(request):
    if INTERPRETED:
        from ace_kernels.gpu.backend import TritonBackend

        return TritonBackend(TRITON[request.param], "cpu")
    isa, fixed_point = NATIVE[request.param]
    return NativeBackend(find_compiler(), isa, fixed_point=fixed_point, threads=2)
