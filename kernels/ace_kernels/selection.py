"""Pick the fastest back end that works for a device and a dtype, and estimate its memory."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, get_args

import torch

from ace_kernels.batch import PAGE_TOKENS
from ace_kernels.cpu.backend import NativeBackend
from ace_kernels.cpu.compiler import BuildError, find_compiler
from ace_kernels.cpu.pools import page_bytes
from ace_kernels.cpu.prepacked import torch_backend
from ace_kernels.cpu.weights import packed_bytes
from ace_kernels.interface import Backend
from ace_kernels.quantization import KVDType, Quantization, quantized_bytes
from ace_kernels.reference import ReferenceBackend
from ace_kernels.shapes import Shape, StateShape

DType = Literal["auto", "float32", "bfloat16", "float16"]

# Runs a back end, and gives its relative error against the reference.
SelfCheck = Callable[[Backend[Any, Any]], float]

# Several times the rounding error of each format, and far below that of a wrong kernel.
TOLERANCES = {"float32": 1e-3, "fixed point": 2e-2, "float16": 2e-2, "bfloat16": 1e-1}

_Candidates = Iterator[tuple[str, Callable[[], Backend[Any, Any]]]]

log = logging.getLogger(__name__)


def select_backend(
    dtype: DType,
    threads: int,
    device: str | None = None,
    self_check: SelfCheck | None = None,
    kv_dtype: KVDType = "auto",
) -> Backend[Any, Any]:
    """The first back end that builds and passes `self_check`. Its description lists any failures.

    It also sets torch's thread count, which is shared by the whole process.
    """
    if dtype not in get_args(DType):
        raise ValueError(f"The dtype must be one of {', '.join(get_args(DType))}, not {dtype!r}.")
    if threads < 1:
        raise ValueError(f"A model needs at least one thread, not {threads}.")
    # Torch's idle threads spin, and would take the cores from ours.
    torch.set_num_threads(1)
    problems: list[str] = []
    if _kind(device) == "cpu":
        fixed_point = dtype != "float32"
        tolerance = TOLERANCES["fixed point" if fixed_point else "float32"]
        backend = _first_working(
            _native(fixed_point, threads, kv_dtype, problems), self_check, tolerance, problems
        )
        if backend is None:
            torch.set_num_threads(threads)
            # Torch's 16-bit multiplies are slower than float32 on most CPUs.
            backend = torch_backend(
                getattr(torch, "float32" if dtype == "auto" else dtype), kv_dtype
            )
    else:
        device = device or "cuda"
        name = _gpu_dtype(dtype, device)
        backend = _first_working(
            _triton(name, device, kv_dtype), self_check, TOLERANCES[name], problems
        )
        backend = backend or ReferenceBackend(getattr(torch, name), device, kv_dtype)
    if problems:
        backend.description += f" (a slower fallback: {'; '.join(dict.fromkeys(problems))})"
        log.warning("The model runs on %s", backend.description)
    return backend


def auto_is_float16(device: str | None) -> bool:
    """Whether this is a GPU too old for bfloat16."""
    is_gpu = _kind(device) == "cuda" and torch.cuda.is_available()
    return is_gpu and torch.cuda.get_device_capability(device) < (8, 0)


def matrix_bytes(
    rows: int,
    inputs: int,
    dtype: DType,
    quantization: Quantization,
    device: str | None = None,
    kv_dtype: KVDType = "auto",
) -> int:
    size = _element_bytes(dtype, device, kv_dtype)
    if _kind(device) != "cpu" and quantization != "none":
        return quantized_bytes(rows, inputs, quantization)
    if _is_native(device, kv_dtype):
        return packed_bytes(rows, inputs, size, quantization)
    return rows * inputs * size  # Plain torch holds even a quantized matrix at full size.


def slot_bytes(
    shape: Shape, dtype: DType, device: str | None = None, kv_dtype: KVDType = "auto"
) -> int:
    """The size of one token's KV, or of one state checkpoint."""
    if isinstance(shape, StateShape):
        return shape.layers * shape.layer_floats * torch.float32.itemsize
    size = 1 if kv_dtype == "fp8" else _element_bytes(dtype, device, kv_dtype)
    native = _is_native(device, kv_dtype)
    head = page_bytes(shape.head_dim, size) // PAGE_TOKENS if native else 2 * shape.head_dim * size
    return shape.layers * shape.kv_heads * head


def _first_working(
    candidates: _Candidates, self_check: SelfCheck | None, tolerance: float, problems: list[str]
) -> Backend[Any, Any] | None:
    for name, make in candidates:
        try:
            backend = make()
            if self_check is None or self_check(backend) <= tolerance:
                return backend
            problems.append(f"the {name} disagree with the reference")
        except BuildError as error:
            problems.append(str(error))
        except Exception as error:  # An operation is missing, or one of Triton's stages failed.
            log.warning("The %s failed", name, exc_info=True)
            problems.append(f"the {name} failed with {error!r:.200}")
    return None


def _native(fixed_point: bool, threads: int, kv_dtype: KVDType, problems: list[str]) -> _Candidates:
    if kv_dtype == "fp8":
        problems.append("the native CPU kernels have no fp8 KV; set kv_dtype to auto")
        return
    try:
        compiler = find_compiler()
    except BuildError as error:
        problems.append(str(error))
        return
    for isa in compiler.isas():
        make = partial(NativeBackend, compiler, isa, fixed_point=fixed_point, threads=threads)
        yield f"{isa.name} kernels", make


def _triton(dtype: str, device: str, kv_dtype: KVDType) -> _Candidates:
    def make(graphs: bool) -> Backend[Any, Any]:
        from ace_kernels.gpu.backend import (
            TritonBackend,  # Triton may be absent, or fail to import.
        )

        return TritonBackend(getattr(torch, dtype), device, kv_dtype, graphs=graphs)

    yield "CUDA graphs", partial(make, graphs=True)
    yield "Triton kernels", partial(make, graphs=False)


def _gpu_dtype(dtype: DType, device: str) -> str:
    if _kind(device) != "cuda" or not torch.cuda.is_available():
        raise ValueError(f"Torch has no CUDA device {device!r} here; use cpu.")
    if dtype != "auto":
        return dtype
    return "float16" if auto_is_float16(device) else "bfloat16"


def _element_bytes(dtype: DType, device: str | None, kv_dtype: KVDType) -> int:
    if dtype == "auto" and _kind(device) == "cpu" and not _is_native(device, kv_dtype):
        return 4
    return 4 if dtype == "float32" else 2


def _kind(device: str | None) -> str:
    return torch.device(device).type if device else "cuda" if torch.cuda.is_available() else "cpu"


def _is_native(device: str | None, kv_dtype: KVDType) -> bool:
    if _kind(device) != "cpu" or kv_dtype == "fp8":
        return False
    try:
        find_compiler()
    except BuildError:
        return False
    return True
