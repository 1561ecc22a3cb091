"""Choosing a back end: the fastest that works, and a note whenever that is a fallback."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from ace_kernels import PAGE_TOKENS, AttentionShape, select_backend, selection, slot_bytes
from ace_kernels.cpu.backend import NativeBackend
from ace_kernels.cpu.compiler import Compiler, find_compiler
from ace_kernels.cpu.isa import ISAS
from ace_kernels.cpu.program import Recorder
from tests.workers.engine.models.tiny import save_chat_model
from workers.engine.models import load_model

SHAPE = AttentionShape(layers=30, heads=9, kv_heads=3, head_dim=64)


@pytest.fixture(autouse=True)
def keep_torch_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("dtype", "numbers"),
    [("auto", "16-bit fixed point"), ("bfloat16", "16-bit fixed point"), ("float32", "float32")],
)
def test_the_fastest_isa_is_the_default(dtype, numbers):
    fastest = find_compiler().isas()[0]
    backend = select_backend(dtype, 2, "cpu")
    assert backend.description == f"native {fastest.name}, {numbers}, 2 threads"


def test_an_isa_that_computes_wrongly_is_skipped(monkeypatch, tmp_path):
    class Faulty(NativeBackend):
        def pack(self, weight, bias=None, **options):
            return super().pack(
                weight.flip(1) if f"{fastest.name}," in self.description else weight,
                bias,
                **options,
            )

    fastest, following, *_ = find_compiler().isas()
    monkeypatch.setattr(selection, "NativeBackend", Faulty)
    description = load_model(save_chat_model(tmp_path), threads=1, device="cpu").backend
    assert description.startswith(f"native {following.name},")
    assert f"the {fastest.name} kernels disagree with the reference" in description


def test_a_missing_operation_slows_only_the_models_that_need_it(monkeypatch, tmp_path):
    def description(family):
        return load_model(
            save_chat_model(tmp_path / family, family), threads=1, device="cpu"
        ).backend

    monkeypatch.delattr(Recorder, "norm_geglu")
    assert description("llama").startswith("native")
    assert re.match(".*torch on cpu.*slower fallback.*norm_geglu", description("gemma3"))


def test_without_a_compiler_torch_runs_and_says_why(monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    backend = select_backend("auto", 1, "cpu")
    assert "torch on cpu, float32" in backend.description
    assert "install g++" in backend.description
    page = backend.new_pool(SHAPE, 1).storage
    assert page.nbytes == PAGE_TOKENS * slot_bytes(SHAPE, "auto", "cpu")


def test_a_compiler_that_fails_is_quoted(monkeypatch):
    monkeypatch.setenv("CXX", f"{find_compiler().command[0]} -include no-such-header.h")
    assert "no-such-header.h" in select_backend("auto", 1, "cpu").description


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(("int4", 1, "cpu"), "float32"), (("auto", 0, "cpu"), "thread"), (("auto", 1, "xpu"), "xpu")],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        select_backend(*arguments)


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_a_pool_has_the_estimated_size_and_is_committed_lazily(dtype):
    backend, process = select_backend(dtype, 1, "cpu"), psutil.Process()
    before = process.memory_info().rss
    pool = backend.new_pool(SHAPE, 2000)
    assert pool.storage.nbytes == 2000 * PAGE_TOKENS * slot_bytes(SHAPE, dtype, "cpu")
    assert process.memory_info().rss - before < pool.storage.nbytes / 10


@pytest.mark.slow
def test_two_builds_at_once_leave_one_library_that_is_reused(monkeypatch, tmp_path):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path)
    compiler, isa = find_compiler(), ISAS[-1]
    with ThreadPoolExecutor(2) as builders:
        [library] = set(builders.map(lambda _: compiler.build(isa, fixed_point=False), range(2)))
    assert set(library.parent.iterdir()) == {library, library.with_suffix(".lock")}
    built = library.stat().st_ino
    NativeBackend(compiler, isa, fixed_point=False, threads=1)
    assert library.stat().st_ino == built


def test_isas_follow_the_features_that_the_compiler_reports():
    def names(*features):
        macros = "".join(f"#define __{feature}__ 1\n" for feature in features)
        return [isa.name for isa in Compiler(("c++",), macros).isas()]

    skylake = ("AVX2", "FMA", "AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL")
    assert names(*skylake, "AVX512VNNI") == ["avx512-vnni", "avx512", "avx2", "portable"]
    assert names(*skylake, "AVX512VNNI", "SSE4A")[:2] == ["avx512-zen", "avx512-vnni"]
    assert names(*skylake, "AVX512VNNI", "SSE4A", "AVX512VP2INTERSECT")[0] == "avx512-zen5"
    assert names(*skylake, "AVX512VNNI", "AVX512VP2INTERSECT")[0] == "avx512-vnni"
    assert names(*skylake) == ["avx512", "avx2", "portable"]
    assert names("AVX2") == ["portable"]
    assert names("aarch64") == ["neon", "portable"]


def test_the_cpu_path_imports_neither_triton_nor_msgspec():
    script = "import sys, ace_kernels, workers.engine.models\n"
    script += "ace_kernels.select_backend('auto', 1, 'cpu'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "ace_kernels.cpu.backend" in modules
    assert not {"triton", "msgspec"} & set(modules)
