"""The Triton kernels pass in the interpreter, and compile for real GPUs with no spills."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from ace_kernels.gpu import (  # noqa: E402
    attention,
    delta_rule,
    experts,
    inputs,
    quantized,
    rowwise,
    sampling,
    state_space,
)
from ace_kernels.gpu.backend import TritonBackend  # noqa: E402
from ace_kernels.gpu.draws import launch_sampling  # noqa: E402
from ace_kernels.gpu.expert_layer import add_experts  # noqa: E402
from ace_kernels.interface import Experts  # noqa: E402
from workers.engine.gpu_check.shapes import REAL  # noqa: E402
from workers.engine.models import Model  # noqa: E402
from workers.engine.models.random_tensors import RandomTensors  # noqa: E402
from workers.engine.models.self_check import miniature  # noqa: E402

TYPES = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.int8: "*i8",
    torch.uint8: "*u8",
}
# The most that a block may have. Code for sm_80 must also suit sm_86 and sm_89.
SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10}
CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


def test_operations_and_models_in_the_interpreter():
    tests = ["tests/kernels/test_operations.py", "tests/workers/engine/models/test_on_triton.py"]
    tests += ["tests/kernels/test_device_steps.py"]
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


@pytest.fixture(scope="module")
def launches():
    """Each distinct kernel that the back end launches, for the heads of real models."""
    found = {}

    def record(kernel, *arguments, grid, warmup, num_warps=4, maxnreg=None, **named):
        source = source_of(kernel, dict(zip(kernel.arg_names, arguments, strict=False)) | named)
        found[source.hash(), num_warps] = source, {"num_warps": num_warps, "maxnreg": maxnreg}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", record)
        for name in ("Llama 8B", "Gemma 1B", "Granite 350M", "Qwen3.5 MoE"):
            launch_a_step(replace(miniature(REAL[name]), hidden_size=REAL[name].hidden_size))
        for name in ("Llama 8B", "Gemma 1B"):
            logits, words = torch.ones(1, REAL[name].vocab_size), torch.ones(1, dtype=torch.int32)
            launch_sampling(logits.bfloat16(), words, words, words, words, words)
        for quantization in ("int8", "mxfp4"):
            backend = TritonBackend(torch.bfloat16, "cpu")
            matrix = backend.pack(torch.ones(128, 4096), quantization=quantization)
            launch_experts(backend, quantization)
            matrix.rows(torch.zeros(1, dtype=torch.int32), 1.0)
            for rows in (1, 100):
                x = torch.ones(rows, 4096, dtype=torch.bfloat16)
                matrix.add_to(x.new_ones(rows, 128), x)
        launch_experts(backend, "none")
    return list(found.values())


def launch_experts(backend, quantization):
    """Many experts, with few rows for each and with many."""
    gate_up, down = (backend.pack(torch.ones(256 * 32, 512), quantization=quantization),) * 2
    layer = Experts(None, backend.pack(torch.ones(256, 512)), gate_up, down, 8, True)
    for rows in (1, 1024):
        x = torch.ones(rows, 512, dtype=torch.bfloat16)
        add_experts(x, x, layer)


def launch_a_step(config):
    model = Model(config, RandomTensors(), TritonBackend(torch.bfloat16, "cpu"))
    pools = model.new_pools({"full": 512, "window": 512, "state": 1})  # Enough to split.
    model.forward([model.chunk(np.arange(9), 0, np.zeros(1, np.int32), 1)], pools)


def source_of(kernel, arguments):
    """With the types and alignments that Triton's launcher would note."""
    signature, constants, aligned = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        name, value = parameter.name, arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[name], constants[name] = "constexpr", value
        elif isinstance(value, float):
            signature[name] = "fp32"
        else:
            is_tensor = isinstance(value, torch.Tensor)
            signature[name] = TYPES[value.dtype] if is_tensor else "i32"
            number = value.data_ptr() if is_tensor else value
            if number % 16 == 0 and not parameter.do_not_specialize:
                aligned[index,] = [["tt.divisibility", 16]]
    return ASTSource(kernel, signature, constants, aligned)


def test_real_models_launch_every_kernel(launches):
    defined = (
        vars(attention)
        | vars(delta_rule)
        | vars(experts)
        | vars(inputs)
        | vars(sampling)
        | vars(quantized)
        | vars(rowwise)
        | vars(state_space)
    )
    public = {n for n, k in defined.items() if isinstance(k, triton.JITFunction) and n[0] != "_"}
    assert {source.name for source, _ in launches} == public


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles_with_no_spills(launches, capability, tmp_path):
    target, binary = GPUTarget("cuda", capability, 32), tmp_path / "kernel.cubin"
    too_large = []
    for source, options in launches:
        compiled = triton.compile(source, target=target, options=options)
        binary.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([CUOBJDUMP, "-res-usage", binary], text=True)
        stack, local = map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage))
        # In Triton 3.6, the cosine of a huge angle keeps a small array on the stack by design.
        spills = local or stack > (32 if source.name == "angles" else 0)
        if spills or compiled.metadata.shared > SHARED_MEMORY[capability]:
            too_large.append(f"{usage} shared: {compiled.metadata.shared}, {source.constants}")
    assert not too_large, "\n".join(too_large)
