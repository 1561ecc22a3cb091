"""Each kernel that the back end launches compiles for real GPUs, with no spills."""

import importlib
import pkgutil
import re
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402
from triton.runtime.jit import mangle_type  # noqa: E402

from ace_kernels import gpu  # noqa: E402
from ace_kernels.gpu.attention_case import AttentionCase, Setting  # noqa: E402
from ace_kernels.gpu.backend import TritonBackend  # noqa: E402
from ace_kernels.gpu.draws import launch_sampling  # noqa: E402
from ace_kernels.gpu.expert_layer import add_experts  # noqa: E402
from ace_kernels.gpu.trial import candidates  # noqa: E402
from ace_kernels.gpu.tuning import Prefill, Tuning  # noqa: E402
from ace_kernels.interface import Experts  # noqa: E402
from ace_kernels.quantization import Quantization, fp8_weight  # noqa: E402
from workers.engine.gpu_check.shapes import REAL, SMALL  # noqa: E402
from workers.engine.models import Model  # noqa: E402
from workers.engine.models.random_tensors import RandomTensors  # noqa: E402
from workers.engine.models.self_check import error_against_reference, miniature  # noqa: E402

# The most that a block may have. Code for sm_80 must also suit sm_86 and sm_89.
SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10}
CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
OPTIONS = ("num_warps", "num_stages", "maxnreg")
FAMILIES = [name for name in REAL if not name.startswith(("Llama 135M", "Qwen3 0.6B"))]


def tuning_for(capability):
    return Tuning(fp8_conversions=capability >= 89, scaled_multiplies=capability >= 89)


def launch_the_usual(capability):
    for name in FAMILIES:
        launch_a_step(name, "auto", capability)
    for name in ("Llama 8B", "Gemma 1B"):
        logits, words = torch.ones(1, REAL[name].vocab_size), torch.ones(1, dtype=torch.int32)
        launch_sampling(logits.bfloat16(), words, words, words, words, words)
    launch_a_step("Llama 8B", "fp8", capability)
    launch_attention("Llama 8B", "auto", capability)
    launch_multiplies(capability)


def launch_the_rest(capability):
    for name in ("Llama 8B", "Gemma 1B", "Granite 350M"):
        launch_a_step(name, "fp8", capability)
        for kv_dtype in ("auto", "fp8"):
            launch_attention(name, kv_dtype, capability)


def launch_a_step(name, kv_dtype, capability):
    config = replace(miniature(REAL[name]), hidden_size=REAL[name].hidden_size)
    backend = TritonBackend(torch.bfloat16, "cpu", kv_dtype, tuning_for(capability))
    model = Model(config, RandomTensors(), backend)
    pools = model.new_pools({"full": 512, "window": 512, "state": 1})  # Enough to split.
    model.forward([model.chunk(np.arange(9), 0, np.zeros(1, np.int32), 1)], pools)


def launch_attention(name, kv_dtype, capability):
    """Decodes on a shared prefix, and each of our own candidates for prefill."""
    setting = Setting("cpu", torch.bfloat16, kv_dtype, replace(REAL[name].attention(), layers=1))
    tuning = tuning_for(capability)
    AttentionCase(setting, tuning, 512, 513, streams=9, shared=512).run(1)
    for prefill in candidates(setting, divmod(capability, 10)):
        if prefill.kernel in ("paged", "gathered"):
            AttentionCase(setting, replace(tuning, prefill=prefill), 0, 512).run(1)


def launch_multiplies(capability):
    backend = TritonBackend(torch.bfloat16, "cpu", tuning=tuning_for(capability))
    ones = torch.ones(16, 4096)
    by_block = fp8_weight(ones.to(torch.float8_e4m3fn), ones[:, :32], 128)
    matrices = [backend.pack(ones, quantization=kind) for kind in ("int8", "mxfp4", "fp8")]
    for matrix in (*matrices, backend.pack(by_block)):
        matrix.rows(torch.zeros(1, dtype=torch.int32), 1.0)
        for rows in (1, 100, 300):
            x = torch.ones(rows, 4096, dtype=torch.bfloat16)
            matrix.add_to(x.new_ones(rows, 16), x)
    backend.pack(torch.ones(16, 14_336), quantization="fp8")(torch.ones(1, 14_336).bfloat16())
    for quantization in get_args(Quantization):
        launch_experts(backend, quantization)


def launch_experts(backend, quantization):
    """Many experts, with few rows for each and with many."""
    gate_up, down = (backend.pack(torch.ones(256 * 32, 512), quantization=quantization),) * 2
    layer = Experts(None, backend.pack(torch.ones(256, 512)), gate_up, down, 8, True)
    for rows in (1, 1024):
        x = torch.ones(rows, 512, dtype=torch.bfloat16)
        add_experts(x, x, layer)


def launches_of(launch, capability):
    """Each distinct kernel that `launch` starts, with its options. None of them runs."""
    found = {}

    def record(kernel, *arguments, grid, warmup, **named):
        options = {name: named.pop(name) for name in OPTIONS if name in named}
        source = source_of(kernel, dict(zip(kernel.arg_names, arguments, strict=False)) | named)
        found[source.hash(), *options.items()] = source, options

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", record)
        launch(capability)
    return list(found.values())


def source_of(kernel, arguments):
    """With the types and alignments that Triton's launcher would note."""
    signature, constants, aligned = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        name, value = parameter.name, arguments[parameter.name]
        if parameter.is_constexpr or value is None:
            signature[name], constants[name] = "constexpr", value
            continue
        signature[name] = mangle_type(value)
        number = value.data_ptr() if isinstance(value, torch.Tensor) else value
        if isinstance(number, int) and number % 16 == 0 and not parameter.do_not_specialize:
            aligned[index,] = [["tt.divisibility", 16]]
    return ASTSource(kernel, signature, constants, aligned)


def test_real_models_launch_every_kernel():
    modules = [
        importlib.import_module(module.name)
        for module in pkgutil.iter_modules(gpu.__path__, f"{gpu.__name__}.")
    ]
    public = {
        name
        for module in modules
        for name, kernel in vars(module).items()
        if isinstance(kernel, triton.JITFunction) and name[0] != "_"
    }
    assert {source.name for source, _ in launches_of(launch_the_usual, 90)} == public


@pytest.mark.parametrize(
    ("weights", "kernels"),
    [
        ("fp8", {"attend_shared", "merge_splits", "gather_kv", "attend_gathered", "quantize_rows"}),
        ("int8", {"multiply", "look_up"}),
    ],
)
def test_the_self_check_reaches_the_optional_kernels(weights, kernels):
    def self_check(capability):
        tuning = replace(tuning_for(capability), prefill=Prefill("gathered"))
        backend = TritonBackend(torch.bfloat16, "cpu", "fp8", tuning)
        error_against_reference(SMALL["Llama tiny"], weights, backend, "fp8")

    assert {source.name for source, _ in launches_of(self_check, 90)} >= kernels


@pytest.mark.timeout(1200)  # With an empty cache, Triton compiles for minutes.
@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize(
    "launch", [launch_the_usual, pytest.param(launch_the_rest, marks=pytest.mark.slow)]
)
def test_every_kernel_compiles_with_no_spills(launch, capability, tmp_path):
    target, binary = GPUTarget("cuda", capability, 32), tmp_path / "kernel.cubin"
    too_large = []
    for source, options in launches_of(launch, capability):
        compiled = triton.compile(source, target=target, options=options)
        binary.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([CUOBJDUMP, "-res-usage", binary], text=True)
        stack, local = map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage))
        # In Triton 3.6, the cosine of a huge angle keeps a small array on the stack by design.
        spills = local or stack > (32 if source.name == "angles" else 0)
        if spills or compiled.metadata.shared > SHARED_MEMORY[capability]:
            sizes = f"stack {stack}, shared memory {compiled.metadata.shared}"
            too_large.append(f"{source.name}: {sizes}, {options}, {[*source.constants.values()]}")
    assert not too_large, "\n".join(too_large)
