"""The Triton kernels pass in the interpreter, and compile for real GPUs."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from kernels import AttentionShape, Batch, Chunk, Norm

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from kernels.gpu import attention, rowwise  # noqa: E402
from kernels.gpu.backend import TritonBackend  # noqa: E402

TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32"}
SHARED_MEMORY = 99 << 10  # The least that a block may have on any GPU from sm_80 on.


def test_operations_and_a_model_in_the_interpreter():
    tests = ["tests/kernels/test_operations.py", "tests/workers/engine/models/test_on_triton.py"]
    # The interpreter takes milliseconds a row, so it leaves out long cases that add little.
    too_slow = "even_attention or whole_layer or (across_blocks and float16)"
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-v", "-k", f"not ({too_slow})", *tests],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "test_attention_across_blocks[triton-float32] PASSED" in run.stdout
    assert "test_a_model_runs_through_the_triton_kernels PASSED" in run.stdout


def launches_of_a_layer(monkeypatch):
    """Each kernel with the arguments that the back end gives it, for heads like an 8B model's."""
    launches = []

    def record(kernel, *arguments, grid, warmup, **named):
        launches.append((kernel, dict(zip(kernel.arg_names, arguments, strict=False)) | named))

    monkeypatch.setattr(triton.JITFunction, "run", record)
    backend = TritonBackend(torch.bfloat16, "cpu")
    table, qkv = backend.pack(torch.ones(9, 64)), backend.pack(torch.ones(48 * 128, 64))
    norm = Norm(torch.ones(64), 1e-5)

    def forward(ops):
        x, angles = ops.embed(table), ops.angles(torch.ones(64))
        ops.attend(ops.rotate_and_store(ops.norm_linear(x, norm, qkv), angles, 0), 0)
        return ops.norm_swiglu(x, norm, qkv)

    pages = np.zeros(1, np.int32)
    batch = Batch.of([Chunk(np.arange(9), 0, pages, True), Chunk(np.arange(1), 0, pages, True)])
    backend.compile(forward)(batch, backend.new_pool(AttentionShape(1, 32, 8, 128), 1))
    return launches


def source_of(kernel, arguments):
    signature, constants, aligned = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        name, value = parameter.name, arguments[parameter.name]
        if parameter.is_constexpr:
            signature[name], constants[name] = "constexpr", value
        elif isinstance(value, float):
            signature[name] = "fp32"
        else:
            is_tensor = isinstance(value, torch.Tensor)
            signature[name] = TYPES[value.dtype] if is_tensor else "i32"
            if is_tensor or value % 16 == 0:
                aligned[index,] = [["tt.divisibility", 16]]
    return ASTSource(kernel, signature, constants, aligned)


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(monkeypatch, capability):
    launches = launches_of_a_layer(monkeypatch)
    defined = vars(attention) | vars(rowwise)
    public = {n for n, k in defined.items() if isinstance(k, triton.JITFunction) and n[0] != "_"}
    assert {kernel.__name__ for kernel, _ in launches} == public
    for kernel, arguments in launches:
        target = GPUTarget("cuda", capability, 32)
        compiled = triton.compile(source_of(kernel, arguments), target=target)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_MEMORY
