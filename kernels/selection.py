"""Pick the fastest back end that works for a device and a dtype."""

from typing import Any, Literal, get_args

import torch

from kernels.batch import PAGE_TOKENS
from kernels.cpu.backend import NativeBackend, page_bytes
from kernels.cpu.compiler import BuildError, find_compiler
from kernels.interface import AttentionShape, Backend
from kernels.reference import ReferenceBackend
from kernels.selfcheck import error_against_reference

DType = Literal["auto", "float32", "bfloat16", "float16"]

# Several times the rounding error of each format, and far below that of a wrong kernel.
TOLERANCES = {"float32": 1e-4, "fixed point": 3e-3, "float16": 1e-2, "bfloat16": 8e-2}


def select_backend(dtype: DType, threads: int, device: str | None = None) -> Backend[Any, Any]:
    """It also sets torch's thread count, which is shared by the whole process."""
    if dtype not in get_args(DType):
        raise ValueError(f"The dtype must be one of {', '.join(get_args(DType))}, not {dtype!r}.")
    if threads < 1:
        raise ValueError(f"A model needs at least one thread, not {threads}.")
    # Torch's idle threads spin, and would take the cores from ours.
    torch.set_num_threads(1)
    if _kind(device) == "cpu":
        return _cpu_backend(dtype, threads)
    return _gpu_backend(dtype, device or "cuda")


def element_bytes(dtype: DType, device: str | None = None) -> int:
    """The size of one weight, known before anything is loaded."""
    if dtype == "auto" and _kind(device) == "cpu" and not _has_compiler():
        return 4
    return 4 if dtype == "float32" else 2


def kv_bytes_per_token(shape: AttentionShape, dtype: DType, device: str | None = None) -> int:
    size = element_bytes(dtype, device)
    native = _kind(device) == "cpu" and _has_compiler()
    head = page_bytes(shape.head_dim, size) // PAGE_TOKENS if native else 2 * shape.head_dim * size
    return shape.layers * shape.kv_heads * head


def _kind(device: str | None) -> str:
    return torch.device(device).type if device else "cuda" if torch.cuda.is_available() else "cpu"


def _has_compiler() -> bool:
    try:
        find_compiler()
    except BuildError:
        return False
    return True


def _cpu_backend(dtype: DType, threads: int) -> Backend[Any, Any]:
    fixed_point = dtype != "float32"
    tolerance = TOLERANCES["fixed point" if fixed_point else "float32"]
    problems: list[str] = []
    try:
        compiler = find_compiler()
    except BuildError as error:
        problems.append(str(error))
    else:
        for form in compiler.forms():
            try:
                backend = NativeBackend(compiler, form, fixed_point=fixed_point, threads=threads)
            except BuildError as error:
                problems.append(str(error))
                continue
            if error_against_reference(backend) <= tolerance:
                return _noting(problems, backend)
            problems.append(f"the {form.name} kernels disagree with the reference")
    torch.set_num_threads(threads)
    # Torch's 16-bit multiplies are slower than float32 on most CPUs.
    name = "float32" if dtype == "auto" else dtype
    return _noting(problems, ReferenceBackend(getattr(torch, name)))


def _gpu_backend(dtype: DType, device: str) -> Backend[Any, Any]:
    if _kind(device) != "cuda" or not torch.cuda.is_available():
        raise ValueError(f"Torch has no CUDA device {device!r} here; use cpu.")
    if dtype == "auto":
        dtype = "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"
    try:
        from kernels.gpu.backend import TritonBackend

        backend = TritonBackend(getattr(torch, dtype), device)
        if error_against_reference(backend) <= TOLERANCES[dtype]:
            return backend
        problem = "the Triton kernels disagree with the reference"
    except Exception as error:  # Triton's import, compiler and launcher each fail in their own way.
        problem = f"Triton failed with {error!r:.200}"
    return _noting([problem], ReferenceBackend(getattr(torch, dtype), device))


def _noting(problems: list[str], backend: Backend[Any, Any]) -> Backend[Any, Any]:
    if problems:
        backend.description += f" (a slower fallback: {'; '.join(dict.fromkeys(problems))})"
    return backend
